/** Peers that need a process of their own: `NAME ARGUMENT...`. */
import { setImmediate as turn } from 'node:timers/promises';
import { Worker } from 'node:worker_threads';
import { connect } from 'udapl/channel';

function liveBytes() {
  globalThis.gc();
  globalThis.gc();
  const { heapUsed, arrayBuffers } = process.memoryUsage();
  return heapUsed + arrayBuffers;
}

async function echo(port) {
  const channel = await connect({ port });
  for await (const { data } of channel) await channel.send(data);
}

/** Prints how far its memory has grown at most, from a fifth of the way to the end. */
function growthMeter(total) {
  const samples = [];
  process.on('exit', () => console.log(Math.max(...samples) - samples[0]));
  return (done) => done % (total / 5) === 0 && samples.push(liveBytes());
}

const programs = {
  async echo(port, channels = 1) {
    await Promise.all(Array.from({ length: channels }, () => echo(port)));
  },

  echoInWorker(port) {
    new Worker(new URL(import.meta.url), { argv: ['echo', port] });
  },

  async flood(port, total) {
    const channel = await connect({ port });
    const meter = growthMeter(total);
    for (let i = 1; i <= total; i++) {
      await channel.send(new Uint8Array(i % 50 === 0 ? 100_000 : 2000));
      meter(i);
    }
    await channel.close();
  },

  async dawdle(port, total) {
    const channel = await connect({ port, window: 2 ** 18 });
    const meter = growthMeter(total);
    let done = 0;
    channel.consume(() => turn().then(() => meter(++done))).subscribe();
  },

  /** Keeps a channel as busy as it can be, until a timer has had its turn many times. */
  async hog(port) {
    const channel = await connect({ port });
    let ticks = 0;
    const timer = setInterval(() => ticks++, 1);
    const reading = (async () => {
      while (ticks < 30) await channel.receive();
    })();
    while (ticks < 30) await channel.send(new Uint8Array(8));
    clearInterval(timer);
    await channel.send([]);
    await reading;
    await channel.close();
  },
};

const [name, ...args] = process.argv.slice(2);
await programs[name](...args.map(Number));
