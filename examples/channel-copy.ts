/**
 * Copies a file through a channel with `stream.pipeline`, and shows a progress bar.
 *
 *     node dist/examples/channel-copy.js receive DESTINATION [--host ADDRESS] [--port PORT]
 *     node dist/examples/channel-copy.js send SOURCE [--host HOST] --port PORT
 *
 * The receiver never replaces a file, deletes an incomplete one, and answers with the digest
 * of what it wrote. If COPY_TOKEN is set, both sides must have the same value.
 */
import { createHash, type Hash } from 'node:crypto';
import { open, rm } from 'node:fs/promises';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { parseArgs } from 'node:util';
import { Presets, SingleBar } from 'cli-progress';
import { firstValueFrom } from 'rxjs';
import { type Channel, connect, type ConnectOptions, listen } from 'udapl/channel';
import { integer, runProgram } from './program.js';

const CHUNK = 2 ** 20;
const USAGE = 'Give "receive DESTINATION" or "send SOURCE --port PORT"';

/** A pipeline stage that hashes and counts the chunks that pass through it. */
const hashing = (hash: Hash, onBytes?: (count: number) => void) =>
  async function* (chunks: AsyncIterable<Buffer>): AsyncIterable<Buffer> {
    for await (const chunk of chunks) {
      hash.update(chunk);
      yield chunk;
      onBytes?.(chunk.length);
    }
  };

async function send(path: string, options: ConnectOptions): Promise<void> {
  const file = await open(path);
  const format = '{bar} {percentage}% | {value} of {total} bytes | ETA {eta_formatted}';
  const bar = new SingleBar({ format, noTTYOutput: true }, Presets.shades_classic);
  let channel: Channel | undefined;
  try {
    const stats = await file.stat();
    if (stats.isDirectory()) throw new Error(`${path} is a folder; give the path of a file`);
    channel = await connect(options);
    const hash = createHash('sha256');
    bar.start(stats.size, 0);
    const [answer] = await Promise.all([
      buffer(channel.duplex()),
      pipeline(
        file.createReadStream({ highWaterMark: CHUNK }),
        hashing(hash, (count) => bar.increment(count)),
        channel.duplex(),
      ),
    ]);
    await channel.close();
    if (!answer.equals(hash.digest())) throw new Error('The copy differs');
    bar.stop();
    console.log(`Copied over ${channel.link}; SHA-256 ${answer.toString('hex')}`);
  } finally {
    bar.stop();
    channel?.abort();
    await file.close();
  }
}

async function receive(path: string, options: ConnectOptions): Promise<void> {
  const server = await listen(options);
  let channel: Channel | undefined;
  try {
    const file = await open(path, 'wx');
    console.log(`Listening on ${server.address} port ${server.port}`);
    const hash = createHash('sha256');
    try {
      channel = await firstValueFrom(server.channels$);
      server.close();
      // Reading a stream to its end would destroy it, and the digest has still to be sent.
      const chunks = channel.duplex({ allowHalfOpen: true }).iterator({ destroyOnReturn: false });
      await pipeline(chunks, hashing(hash), file.createWriteStream());
    } catch (error) {
      await rm(path);
      throw error;
    }
    await channel.send(hash.digest());
    await channel.close();
  } finally {
    server.close();
    channel?.abort();
  }
}

await runProgram('channel-copy', async () => {
  const text = { type: 'string' } as const;
  const parsed = parseArgs({ options: { host: text, port: text }, allowPositionals: true });
  const { positionals, values } = parsed;
  const [role, path] = positionals;
  if (positionals.length !== 2 || !['send', 'receive'].includes(role)) throw new Error(USAGE);
  const port = integer('--port', values.port ?? '0', role === 'send' ? 1 : 0, 65535);
  const options = { host: values.host, port, token: process.env.COPY_TOKEN };
  await (role === 'send' ? send : receive)(path, options);
});
