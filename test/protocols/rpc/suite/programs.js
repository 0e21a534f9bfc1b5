/** Peers that need a process of their own: `NAME ARGUMENT...`. */
import assert from 'node:assert/strict';
import { writeSync } from 'node:fs';
import { NEVER } from 'rxjs';
import { connect, connectPool, expose, serve } from 'udapl/rpc';
import { expectHeld, expectIdle } from '../../liveness.js';

/** Stops in the middle of its caller, which to the library is a thread that was blocked. */
function stop() {
  writeSync(1, 'stopping\n');
  process.kill(process.pid, 'SIGSTOP');
}

const codeOf = (promise) => promise.then(() => 'succeeded').catch(({ code }) => code);

const programs = {
  async references() {
    let answer;
    const server = await serve({
      hold: () => new Promise((resolve) => (answer = resolve)),
      never: () => NEVER,
      memory: () => expose(Uint8Array.of(5)),
    });
    const { port } = server;
    await expectHeld('a server');
    assert.equal(server.unref(), server);
    await expectIdle();

    const client = await connect({ port });
    await expectHeld('a client');
    assert.equal(client.unref(), client);
    client.stream$('never').subscribe({ error: () => undefined });
    const remote = await client.call('memory');
    await expectIdle();
    assert.deepEqual(await remote.read(), Uint8Array.of(5));
    for (const each of [server, client]) {
      assert.equal(each.ref(), each);
      await expectHeld('ref()');
      each.unref();
    }
    const call = client.call('hold');
    await expectHeld('a pending call');
    await client.call('memory');
    answer();
    await call;
    await expectIdle();

    const pool = await connectPool([{ port }]);
    await server.ref().close({ timeout: 0 });
    await expectHeld('a pool that is reconnecting');
    await pool.close();
    // The unreferenced client is still trying to reconnect.
    await expectIdle();
    console.log('done');
  },

  /** Stops with one connection idle and one writing, and prints what becomes of each. */
  async stoppedHolders(port) {
    const clients = [await connect({ port }), await connect({ port })];
    const [idle, busy] = await Promise.all(clients.map((client, i) => client.call('get', i)));
    const name = await clients[0].call('who');
    await idle.read();
    let late;
    const onProgress = () => {
      if (late !== undefined) return;
      stop();
      late = Promise.all([idle.read(), idle.write(Uint8Array.of(1))].map(codeOf));
    };
    const code = await codeOf(busy.write(new Uint8Array(busy.byteLength), { onProgress }));
    const codes = await late;
    const hasReconnected = (await clients[0].call('who')) !== name;
    // The first call may still go to a connection that has broken.
    await clients[1].call('who').catch(() => clients[1].call('who'));
    console.log(JSON.stringify({ idle: { codes, hasReconnected }, busy: code }));
    await Promise.all(clients.map((client) => client.close()));
  },

  async copyHalf(port) {
    const client = await connect({ port });
    const remote = await client.call('get');
    const length = remote.byteLength / 2;
    console.log('ready');
    while ((await remote.read({ length: 1 }))[0] === 0);
    await remote.write(await remote.read({ length }), { offset: length });
    await client.close();
  },
};

const [name, ...args] = process.argv.slice(2);
await programs[name](...args.map(Number));
