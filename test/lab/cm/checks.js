import { connectionCases, datagramCases } from '../../protocols/cm/suite/index.js';
import { runCase } from '../../protocols/cm/suite/world.js';
import devices from './devices.js';
import injected from './injected.js';
import interop from './interop.js';
import names from './names.js';

let groups = 0;

/** No id is told its adapter: the address selects it. */
const RXE = {
  adapter: 'rxe0',
  link: 'roce',
  host: '192.0.2.1',
  otherHosts: [
    ['2001:db8::1', '2001:db8::1'],
    ['localhost', '192.0.2.1'],
  ],
  otherFamily: '2001:db8::1',
  group: () => `239.1.1.${++groups}`,
};
const SIW = { ...RXE, adapter: 'siw0', link: 'iwarp', host: '198.51.100.1', otherHosts: [] };

function on(target, cases, wanted = /./) {
  const chosen = Object.entries(cases).filter(([title]) => wanted.test(title));
  return Object.fromEntries(
    chosen.map(([title, check]) => [`${target.adapter}: ${title}`, () => runCase(check, target)]),
  );
}

/** By title, in the order in which they run. */
export const checks = {
  ...on(RXE, { ...connectionCases, ...datagramCases, ...injected }),
  ...on(SIW, connectionCases, /^(?!IPv6)/),
  ...on(RXE, { ...names, ...interop, ...devices }),
};
