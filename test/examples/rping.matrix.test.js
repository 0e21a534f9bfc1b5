import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { fails, start, succeeds } from '../cli/programs.js';

const rping = (t, flags) => start(t, 'examples/rping.js', flags.split(' '));

async function pair(t, serverFlags, clientFlags) {
  const server = rping(t, `-s -a 127.0.0.1 -p 0 ${serverFlags}`);
  const [, port] = await server.prints(/port (\d+)/);
  return { server, client: rping(t, `-c -a 127.0.0.1 -p ${port} ${clientFlags}`) };
}

test.serial('both ends see each ping', async (t) => {
  const { server, client } = await pair(t, '-v', '-C 2 -S 20 -V -v');
  const pings = ['ping data: rdma-ping-0: ABCDEF\n', 'ping data: rdma-ping-1: BCDEFG\n'];
  t.is(await succeeds(t, client), pings.join(''));
  t.true((await succeeds(t, server)).endsWith(`server ${pings.join('server ')}`));
});

test.serial('the largest size validates', async (t) => {
  const { server, client } = await pair(t, '-S 65535 -C 100', '-S 65535 -C 100 -V');
  await Promise.all([succeeds(t, server), succeeds(t, client)]);
});

test.serial("a size above the server's fails both ends", async (t) => {
  const { server, client } = await pair(t, '-S 64', '-S 65 -C 1');
  await Promise.all([fails(t, server, /raise -S/), fails(t, client, /The connection with/)]);
});

test.serial('a client that leaves early fails the server', async (t) => {
  const { server } = await pair(t, '-C 3', '-C 2');
  await fails(t, server, /left after 2 of 3 rounds/);
});

test.serial('-V notices a server that writes nothing back', async (t) => {
  const adapter = openAdapter('soft');
  t.teardown(() => adapter.close());
  const zone = adapter.createProtectionZone();
  const endpoint = zone.createEndpoint();
  const message = zone.allocate(16);
  const listener = adapter.listen({ endpoint });
  const client = rping(t, `-c -a 127.0.0.1 -p ${listener.port} -C 1 -V`);
  await (await firstValueFrom(listener.requests$)).accept();
  for (let step = 0; step < 2; step++) {
    await endpoint.receive(message);
    void endpoint.send(message);
  }
  await fails(t, client, /data mismatch in round 0/);
});

for (const [flags, cause] of [
  ['-v', /give -s or -c/],
  ['-c', /server's address/],
  ['-s -S 65536', /-S must be a whole number/],
  ['-s -x', /Unknown option '-x'/],
]) {
  test(`rping ${flags} is refused`, (t) => fails(t, rping(t, flags), cause));
}
