/** `udapl rds-ping`. */
import test from 'ava';
import { fails, start, succeeds } from '../../cli/programs.js';
import { bound, connectionsOf, freshAddress, vacant } from './helpers.js';

const ping = (t, ...args) => start(t, 'cli/main.js', ['rds-ping', '-i', 0, ...args]);
const PATIENT = ['-W', 100_000];

test('it times each answer, given only the address', async (t) => {
  const address = freshAddress();
  await bound(t, { address, servicePort: undefined });
  const output = await succeeds(t, ping(t, address, '-c', 2, ...PATIENT));
  t.regex(output, /^1: \d+ µs\n2: \d+ µs\n.* answered 2 of 2 pings/);
});

test('it takes a name, a service port and a type of service, and prints JSON', async (t) => {
  const socket = await bound(t);
  const flags = ['--service-port', socket.address().servicePort, '-Q', 8, '--json', ...PATIENT];
  const result = JSON.parse(await succeeds(t, ping(t, 'localhost', ...flags)));
  t.like(result, { address: '127.0.0.1', source: '127.0.0.1', answered: 5 });
  t.is(result.roundTripMicros.filter((micros) => micros > 0).length, 5);
  t.like(connectionsOf(socket), [{ typeOfService: 8, nextReceiveSequence: 6 }]);
});

test('with no answer it fails, and says why', async (t) => {
  const { address, servicePort } = await vacant(t);
  const run = ping(t, address, '--service-port', servicePort, '-c', 2, '-W', 300);
  await fails(t, run, /No answer came within 300 ms/);
  t.regex((await run.ended).stdout, /^1: no answer\n2: no answer\n/);
});

/** Makes every name resolve to these addresses in the program. */
function resolvingTo(addresses) {
  const found = JSON.stringify(addresses.map((address) => ({ address, family: 4 })));
  const source = `import dns from 'node:dns/promises';
    import { syncBuiltinESMExports } from 'node:module';
    dns.lookup = async () => ${found};
    syncBuiltinESMExports();`;
  return { NODE_OPTIONS: `--import=data:text/javascript,${encodeURIComponent(source)}` };
}

test('it tries each address of a name, and a failure names them all', async (t) => {
  const { address, servicePort } = (await bound(t, { address: freshAddress() })).address();
  const dead = [freshAddress(), freshAddress()];
  const pingName = (addresses, timeout) => {
    const flags = ['-i', 0, '-c', 2, '-W', timeout, '--service-port', servicePort, '--json'];
    return start(t, 'cli/main.js', ['rds-ping', 'several.test', ...flags], resolvingTo(addresses));
  };
  const found = pingName([dead[0], address], 2000);
  const lost = pingName(dead, 100);
  t.like(JSON.parse(await succeeds(t, found)), { address });
  await fails(t, lost, new RegExp(`${dead[0]}: .*${dead[1]}: `));
});

test('a wildcard and a held service port are refused by name', async (t) => {
  const { servicePort } = (await bound(t)).address();
  await fails(t, ping(t, '0.0.0.0'), /wildcard/);
  const ports = ['--service-port', servicePort, '--local-service-port', servicePort];
  await fails(t, ping(t, '127.0.0.1', ...ports), /held by another process/);
});
