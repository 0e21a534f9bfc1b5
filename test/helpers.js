/** What tests of every part share. The lab's guests load it too, so it must not import ava. */
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { firstValueFrom } from 'rxjs';

export const range = (length) => Array.from({ length }, (_, index) => index);

/**
 * Its period is a prime, so bytes that land in the wrong place do not match. lab/rds/kernel-peer.c
 * makes the same bytes.
 */
export function pattern(length, seed = 0) {
  const period = Uint8Array.from({ length: 251 }, (_, index) => (index + seed) % 251);
  return new Uint8Array(Buffer.alloc(length, period).buffer, 0, length);
}

/** Only there to name a hang, so it is generous enough for an emulated machine under load. */
const UNTIL_DEADLINE_MS = 120_000;

/** Polls a condition. If it never holds, the error quotes its source and has the caller's stack. */
export async function until(condition, everyMs = 2) {
  const deadline = performance.now() + UNTIL_DEADLINE_MS;
  while (!condition()) {
    if (performance.now() > deadline) assert.fail(`Gave up waiting until ${condition}`);
    await sleep(everyMs);
  }
}

/** The error that a promise rejects with. */
export const failureOf = (promise) =>
  promise.then(
    () => assert.fail('It should have failed'),
    (error) => error,
  );

/** Connects two endpoints, through a service point that it closes again. */
export async function connect(client, server, { listenOn, host } = {}) {
  const point = server.adapter.listen({ host: listenOn });
  const accepted = firstValueFrom(point.requests$).then((request) => request.accept(server));
  await Promise.all([client.connect({ host, port: point.port }), accepted]);
  point.close();
}

/** Whether the event loop gets a turn while `call` is awaited again and again, failing or not. */
export async function yieldsToEventLoop(call) {
  // Any turn of the engine that is still running would hide the fault.
  await new Promise((resolve) => setTimeout(resolve, 10));
  let hasTurned = false;
  setImmediate(() => (hasTurned = true));
  for (let i = 0; i < 100_000 && !hasTurned; i++) await call().catch(() => undefined);
  return hasTurned;
}
