import { randomInt } from 'node:crypto';
import test from 'ava';
import { runCase } from './suite/world.js';

const SOFT = {
  adapter: 'soft',
  host: '127.0.0.1',
  otherHosts: [
    ['::1', '::1'],
    ['localhost', '127.0.0.1'],
  ],
  otherFamily: '::1',
  // Other runs on this machine share loopback's groups.
  group: () => `239.${randomInt(256)}.${randomInt(256)}.${randomInt(256)}`,
};

/** Declares a test for each case. Ids take their adapter from the environment, so one link a file. */
export function testOnSoft(link, cases) {
  Object.assign(process.env, { UDAPL_ADAPTER: 'soft', UDAPL_LINKS: link });
  for (const [title, check] of Object.entries(cases)) {
    test.serial(title, (t) => t.notThrowsAsync(runCase(check, { ...SOFT, link })));
  }
}
