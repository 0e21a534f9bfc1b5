/** For programs that check what keeps their process alive. */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { setImmediate as turn, setTimeout as sleep } from 'node:timers/promises';

/** Resolves once nothing keeps the process alive. It never does if something holds it for good. */
export const expectIdle = () => once(process, 'beforeExit').then(() => turn());

/** An unreferenced timer fires only if something else keeps the process alive. */
export async function expectHeld(what) {
  const outcome = await Promise.race([sleep(50, 'held', { ref: false }), expectIdle()]);
  assert.equal(outcome, 'held', `${what} should keep the process alive`);
}
