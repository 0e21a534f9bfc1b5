/** Channel and RPC traffic that any runtime, and any bundle, must carry. `link` is the one to expect. */
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { lastValueFrom, range, toArray } from 'rxjs';
import * as channels from 'udapl/channel';
import { connect, connectPool, DatError, expose, serve } from 'udapl/rpc';

/** Long enough for the engine to stop spinning, so that only a descriptor can wake it. */
const IDLE_MS = 20;

/** Starts an RPC server and a channel server that echoes, and returns their ports. */
export async function startServers() {
  const handle = expose(Float32Array.of(1, 2, 3));
  const rpc = await serve({
    echo: (value) => value,
    count: (to) => range(1, to),
    memory: () => handle,
    never: () => new Promise(() => {}),
    fail() {
      throw new DatError('DAT_INVALID_STATE', 'Not now');
    },
  });
  const echo = await channels.listen();
  echo.channels$.subscribe((channel) =>
    channel.messages$.subscribe({ next: ({ data }) => void channel.send(data), error() {} }),
  );
  return {
    ports: { rpc: rpc.port, echo: echo.port },
    close: () => Promise.all([rpc.close(), echo.close()]),
  };
}

export async function useServers(ports, link) {
  const channel = await channels.connect({ port: ports.echo });
  assert.equal(channel.link, link);
  for (const size of [1, 3000, 100_000, 3 << 20]) {
    const bytes = randomBytes(size);
    await sleep(IDLE_MS);
    const [echoed] = await Promise.all([channel.receive(), channel.send(bytes)]);
    assert.ok(bytes.equals(echoed.data), `${size} bytes`);
  }
  await channel.close();

  const client = await connect({ port: ports.rpc });
  assert.equal(client.link, link);
  const value = {
    text: 'é€😀',
    when: new Date(5),
    table: new Map([[1n, new Set([-0, undefined])]]),
    empty: new ArrayBuffer(0),
    long: Array.from({ length: 5000 }, (_, index) => index),
    large: Float64Array.from({ length: 50_000 }, Math.random),
  };
  assert.deepEqual(await client.call('echo', value), value);
  for (const refused of [() => {}, Promise.resolve(), new WeakRef(value)]) {
    await assert.rejects(client.call('echo', { refused }), { code: 'DAT_INVALID_PARAMETER' });
  }
  await assert.rejects(client.call('fail'), (error) => {
    assert.deepEqual([error.name, error.code], ['DatError', 'DAT_INVALID_STATE']);
    return error instanceof DatError;
  });
  await assert.rejects(client.call('never', 0, { timeout: 5 }), { code: 'DAT_TIMEOUT_EXPIRED' });
  assert.equal(await lastValueFrom(client.stream$('count', 500)), 500);
  const remote = await client.call('memory');
  const into = new Float32Array(3);
  await remote.read({ into });
  assert.deepEqual([...into], [1, 2, 3]);
  await client.close();

  const pool = await connectPool([{ port: ports.rpc }]);
  assert.deepEqual(await lastValueFrom(pool.map$('echo', [1, 2, 3]).pipe(toArray())), [1, 2, 3]);
  await pool.close();
}
