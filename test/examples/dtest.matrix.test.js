import test from 'ava';
import { fails, start, succeeds } from '../cli/programs.js';

const dtest = (t, flags) => start(t, 'examples/dtest.js', flags.split(' '));

async function pair(t, serverFlags, clientFlags = serverFlags) {
  const server = dtest(t, `-P soft --port 0 --greeting-port 0 ${serverFlags}`);
  const [, port, greeting] = await server.prints(/port (\d+), greeting on (\d+)/);
  return [
    server,
    dtest(t, `-h 127.0.0.1 --port ${port} --greeting-port ${greeting} ${clientFlags}`),
  ];
}

for (const flags of ['-b 1 -B 1', '-b 100000 -B 200']) {
  test.serial(`both ends pass with ${flags}`, async (t) => {
    for (const end of await pair(t, flags)) t.regex(await succeeds(t, end), /Complete. PASSED/);
  });
}

test.serial('different sizes fail both ends', async (t) => {
  for (const end of await pair(t, '-b 64', '-b 128')) await fails(t, end, /same -b|connection/);
});

test('a bad size is refused', (t) => fails(t, dtest(t, '-b 0'), /-b must be a whole number/));
