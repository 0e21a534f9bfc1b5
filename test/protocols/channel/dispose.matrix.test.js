/** `await using` gives up after 10 s with no progress, so these wait that out side by side. */
import { setTimeout as sleep } from 'node:timers/promises';
import test from 'ava';
import { failureOf, range } from '../../helpers.js';
import { MiB, numbered, numberOf, Rig } from './suite/rig.js';

const dispose = (resource) => resource[Symbol.asyncDispose]();

for (const link of ['shm', 'tcp']) {
  const check = (title, body) =>
    test(`${link}: ${title}`, (t) => Rig.run(link, (rig) => body(t, rig)));

  check('it gives up on a peer that does not read, and reports the loss', async (t, rig) => {
    const [a] = await rig.pair();
    void a.send(new Uint8Array(9 * MiB));
    await t.throwsAsync(dispose(a), { code: 'DAT_TIMEOUT_EXPIRED' });
    t.is(await a.closed, 'broken');
  });

  check('the loss does not escape from a subscriber', async (t, rig) => {
    const server = await rig.listen();
    server.channels$.subscribe(async (channel) => {
      void channel.send(new Uint8Array(9 * MiB));
      await dispose(channel);
    });
    t.is(await (await rig.connect(server)).closed, 'broken');
  });

  check('it is silent about a message whose send has failed already', async (t, rig) => {
    const [a] = await rig.pair();
    await failureOf(a.send(new Uint8Array(9 * MiB), { timeout: 10 }));
    await t.notThrowsAsync(dispose(a));
  });

  check('it leaves a stopped peer, also through a duplex', async (t, rig) => {
    const server = await rig.listen();
    const { child } = rig.start('echo', server.port, 2);
    const idle = await rig.accept(server);
    const streamed = await rig.accept(server);
    const stream = streamed.duplex();
    child.kill('SIGSTOP');
    await new Promise((resolve) => stream.end(resolve));
    await t.notThrowsAsync(Promise.all([dispose(idle), dispose(stream)]));
    t.deepEqual([idle.isOpen, streamed.isOpen], [false, false]);
  });

  check('it waits for as long as a slow peer keeps reading', async (t, rig) => {
    const [a, b] = await rig.pair({ window: 1 });
    for (const i of range(5)) void a.send(numbered(i));
    const disposed = dispose(a);
    const numbers = [];
    for await (const message of b) {
      if (numbers.push(numberOf(message)) < 4) await sleep(4000);
    }
    await disposed;
    t.deepEqual([numbers, await a.closed], [range(5), 'disconnected']);
  });
}
