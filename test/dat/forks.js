import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { randomFillSync } from 'node:crypto';

const ALL = { access: ['remote-read', 'remote-write'] };

const descriptorsOfChild = () => execFileSync('ls', ['/proc/self/fd'], { encoding: 'utf8' });
/** From before any adapter is open. */
const USUAL_DESCRIPTORS = descriptorsOfChild();

/**
 * Starts a child during each of `count` writes between a pooled Buffer and allocated memory. The
 * bytes must arrive, and the child must end well and inherit no descriptor.
 */
export async function forkDuringWrites(endpoint, count) {
  const pooled = endpoint.zone.register(Buffer.allocUnsafe(256), ALL);
  const allocated = endpoint.zone.allocate(256, ALL);
  const back = endpoint.zone.allocate(1);
  assert.equal(BigInt(allocated.remote().address) % 4096n, 0n);
  for (let round = 0; round < count; round++) {
    const [from, to] = round % 2 === 0 ? [pooled, allocated] : [allocated, pooled];
    const expected = Buffer.from(randomFillSync(from.bytes));
    const written = endpoint.write(from, to.remote());
    assert.equal(descriptorsOfChild(), USUAL_DESCRIPTORS);
    // A read cannot overtake the write.
    await Promise.all([written, endpoint.read(back, to.remote())]);
    assert.ok(expected.equals(to.bytes));
  }
}
