/**
 * Copies a checkpoint of many tensors to two receivers at once, with a progress bar.
 *
 *     node dist/examples/rpc-checkpoint.js
 *
 * Only handles are sent. Each receiver reads the tensors by RDMA, at its own pace and straight into
 * its own arrays, so the sender serialises nothing and queues nothing for the slower one.
 */
import assert from 'node:assert/strict';
import { createHash, randomFillSync } from 'node:crypto';
import { Presets, SingleBar } from 'cli-progress';
import { merge } from 'rxjs';
import { type CallContext, connect, expose, type RemoteMemory, serve } from 'udapl/rpc';
import { serveParent, startServer } from './child-server.js';
import { runProgram } from './program.js';

type Checkpoint = Map<string, Float32Array>;

const LAYERS = 24;
const WIDTH = 192;
/** The elements in each of a layer's tensors: as in a real model, a few are large and many tiny. */
const LAYER = {
  'attention.weight': 4 * WIDTH * WIDTH,
  'attention.bias': 4 * WIDTH,
  'mlp.weight': 8 * WIDTH * WIDTH,
  'mlp.bias': 5 * WIDTH,
  'norm.weight': WIDTH,
  'norm.bias': WIDTH,
};

function randomCheckpoint(): Checkpoint {
  const checkpoint: Checkpoint = new Map();
  for (let layer = 0; layer < LAYERS; layer++) {
    for (const [name, length] of Object.entries(LAYER)) {
      checkpoint.set(`layers.${layer}.${name}`, randomFillSync(new Float32Array(length)));
    }
  }
  return checkpoint;
}

function digestOf(checkpoint: Checkpoint): string {
  const hash = createHash('sha256');
  for (const [name, tensor] of checkpoint) hash.update(`${name} ${tensor.length}\n`).update(tensor);
  return hash.digest('hex');
}

let latest: Checkpoint = new Map();

const receiver = {
  /** Yields the size in bytes of each tensor that has arrived. */
  async *pull(sources: Map<string, RemoteMemory>, { signal }: CallContext) {
    const checkpoint: Checkpoint = new Map();
    for (const [name, source] of sources) {
      const into = new Float32Array(source.byteLength / Float32Array.BYTES_PER_ELEMENT);
      await source.read({ into, signal });
      checkpoint.set(name, into);
      yield into.byteLength;
    }
    // A transfer that fails midway leaves the previous checkpoint in place.
    latest = checkpoint;
  },
  digest: () => digestOf(latest),
};

async function send(): Promise<void> {
  await using first = await startServer('receiver');
  await using second = await startServer('receiver');
  await using toFirst = await connect<typeof receiver>({ port: first.port });
  await using toSecond = await connect<typeof receiver>({ port: second.port });
  const clients = [toFirst, toSecond];

  const checkpoint = randomCheckpoint();
  const digest = digestOf(checkpoint);
  const handles = new Map([...checkpoint].map(([name, tensor]) => [name, expose(tensor)]));
  const size = [...checkpoint.values()].reduce((sum, tensor) => sum + tensor.byteLength, 0);
  console.log(`Sending ${checkpoint.size} tensors, ${size} bytes; SHA-256 ${digest}`);

  const format = '{bar} {percentage}% | {value} of {total} bytes | ETA {eta_formatted}';
  const bar = new SingleBar({ format, noTTYOutput: true }, Presets.shades_classic);
  bar.start(clients.length * size, 0);
  try {
    const arrivals$ = merge(...clients.map((client) => client.stream$('pull', handles)));
    await arrivals$.forEach((count) => bar.increment(count));
  } finally {
    bar.stop();
    await Promise.all([...handles.values()].map((handle) => handle.revoke()));
  }
  // No receiver can reach the tensors now, so training may change them again.
  for (const tensor of checkpoint.values()) tensor.fill(0);

  for (const [i, client] of clients.entries()) {
    const copy = await client.call('digest');
    assert.equal(copy, digest, `The copy at receiver ${i + 1} differs`);
    console.log(`Receiver ${i + 1} has SHA-256 ${copy}`);
  }
}

await runProgram('rpc-checkpoint', async () => {
  if (process.argv[2] === undefined) await send();
  else await serveParent(await serve(receiver));
});
