/** `RUNNER WHEN`: talks under a test runner's fake timers, installed before or after the import. */
import assert from 'node:assert/strict';
import { mock } from 'node:test';
import FakeTimers from '@sinonjs/fake-timers';
import { quickOrFull } from '../../matrix.js';

/** vitest and jest both use this library. It fakes `queueMicrotask` and `performance` too. */
function fakeAsVitest() {
  const clock = FakeTimers.install({ toNotFake: ['nextTick'] });
  return () => clock.uninstall();
}

function fakeAsNode() {
  mock.timers.enable();
  return () => mock.timers.reset();
}

const [runner, when] = process.argv.slice(2);
const fake = runner === 'node:test' ? fakeAsNode : fakeAsVitest;
let restore = when === 'before' ? fake() : undefined;
const { firstValueFrom } = await import('rxjs');
const { connect, listen } = await import('udapl/channel');
restore ??= fake();

async function talk() {
  const server = await listen({ window: 1 << 16 });
  const [a, b] = await Promise.all([
    connect({ port: server.port }),
    firstValueFrom(server.channels$),
  ]);
  server.close();
  for (let left = quickOrFull(300, 3000); left > 0; left--) {
    await Promise.all([a.send(new Uint8Array(8)), b.receive()]);
  }
  // This waits for the receiver's timer, which fetches a message that nobody has asked for.
  await a.send(a.allocate(40_000).bytes);
  await b.receive();
  await assert.rejects(b.receive({ timeout: 5 }), { code: 'DAT_TIMEOUT_EXPIRED' });
  await a.close();
}

await talk();
restore();
await talk();
console.log('done');
