import { firstValueFrom } from 'rxjs';
import { type Channel, connect, listen } from '../../../protocols/channel/index.js';
import { type End, HOST, type Plan } from './end.js';

async function open({ isServer, link, port }: Plan): Promise<Channel> {
  const options = { adapter: 'soft', adapterOptions: { links: [link] }, host: HOST, port };
  if (!isServer) return connect(options);
  const server = await listen(options);
  console.log('listening');
  return firstValueFrom(server.channels$).finally(() => server.close());
}

export async function channelEnd(plan: Plan): Promise<End> {
  const { kind, size } = plan;
  const channel = await open(plan);
  if (channel.link !== plan.link) throw new Error(`It ran over ${channel.link}`);
  const borrow = kind === 'channel-borrow';
  const message = (borrow ? channel.allocate(size).bytes : new Uint8Array(size)).fill(1);
  // `trySend` would copy a large message, and `send` does not.
  const awaits = kind === 'channel-await' || size > 1024;
  let burst: Promise<unknown> | undefined;
  const end: End = {
    onMessage: (length) => plan.onMessage(length, end),
    sendOne: () => void channel.send(message),
    async sendMany(count) {
      if (borrow && awaits) {
        // A zero-copy send resolves only once the peer has read it, so keep two bursts in flight.
        const previous = burst;
        burst = Promise.all(Array.from({ length: count }, () => channel.send(message)));
        await previous;
        return;
      }
      for (let i = 0; i < count; i++) {
        if (awaits || !channel.trySend(message)) await channel.send(message);
      }
    },
    sendEndMarker: () => void channel.send([]),
    close: () => channel.close(),
  };
  async function iterate(): Promise<void> {
    for await (const { data } of channel) end.onMessage(data.length);
  }
  async function echo(): Promise<void> {
    for await (const { data } of channel) await channel.send(data);
  }
  async function pingPong(trips: number): Promise<void> {
    for (let i = 0; i < trips; i++) {
      await channel.send(message);
      const { data } = await channel.receive();
      if (data.length !== size) throw new Error(`An echo of ${data.length} bytes came`);
    }
  }
  if (kind !== 'channel-await') {
    channel.consume(({ data }) => end.onMessage(data.length), { borrow }).subscribe();
  } else if (!plan.echoes) void iterate();
  else if (plan.isServer) void echo();
  else end.pingPong = pingPong;
  return end;
}
