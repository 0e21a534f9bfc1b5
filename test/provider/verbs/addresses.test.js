import test from 'ava';
import { chooseRoute } from '../../../dist/provider/verbs/addresses.js';

// Only text is compared here: nothing is sent.
const OURS = ['203.0.113.1', '203.0.113.2', '2001:db8:5::1', 'fe80::1%eth0'];

const ROUTES = [
  ['127.0.0.1', '203.0.113.1', '203.0.113.1'],
  ['::1', '203.0.113.1', '203.0.113.1'],
  ['0.0.0.0', '203.0.113.1', '203.0.113.1'],
  ['203.0.113.2', '203.0.113.2', '203.0.113.2'],
  ['::ffff:203.0.113.9', '203.0.113.1', '203.0.113.9'],
  ['2001:DB8:5:0::9', '2001:db8:5::1', '2001:db8:5::9'],
  ['fe80::9', 'fe80::1%eth0', 'fe80::9%eth0'],
];

for (const [peer, source, destination] of ROUTES) {
  test(`${peer} is reached from ${source}`, (t) => {
    t.deepEqual(chooseRoute(OURS, peer), { source, destination });
  });
}

test('a peer of a kind that the adapter lacks has no source', (t) => {
  t.is(chooseRoute(['203.0.113.1', 'fe80::1%eth0'], '2001:db8:5::9').source, undefined);
});
