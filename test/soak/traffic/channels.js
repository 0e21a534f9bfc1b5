/** Channels: bursts of messages of every size, echoed. */
import { connect, listen } from 'udapl/channel';
import { checkBytes, MAX_SIZE, oneOf, payload, upTo } from '../bytes.js';
import { ignoreLoss, STALL_MS } from '../faults.js';

export const OPERATIONS = ['echoes'];

const ECHOES = [
  (channel) => channel.consume(({ data }) => channel.send(data)).forEach(() => {}),
  (channel) =>
    channel.consume(({ data }) => channel.send(data), { borrow: true }).forEach(() => {}),
  async (channel) => {
    for await (const { data } of channel) await channel.send(data);
  },
];

export async function serve({ adapter }) {
  const server = await listen({ adapter, handshakeTimeout: STALL_MS });
  server.channels$.subscribe((channel) =>
    oneOf(...ECHOES)(channel)
      .then(() => channel.close())
      .catch(ignoreLoss),
  );
  return { address: { host: server.address, port: server.port }, close: () => server.close() };
}

export async function visit(participant, { host, port }, checked) {
  const { adapter } = participant;
  const window = oneOf(1 << 16, undefined);
  const channel = await connect({ adapter, host, port, window, timeout: STALL_MS });
  let memory;
  try {
    memory = oneOf(channel.isOpen, false) ? channel.allocate(MAX_SIZE) : undefined;
    await participant.repeat(30, async () => {
      const burst = Array.from({ length: upTo(16) }, () => payload(MAX_SIZE));
      const placed = memory?.bytes.subarray(0, burst[0].length);
      placed?.set(burst[0]);
      const sends = burst.with(0, placed ?? burst[0]).map((data) => channel.send(data));
      const check = async () => {
        for (const expected of burst)
          checked('echoes', checkBytes((await channel.receive()).data, expected));
      };
      await Promise.all([...sends, check()]);
    });
    // Close or abort, with a message in flight.
    channel.send(payload(MAX_SIZE)).catch(ignoreLoss);
    if (oneOf(true, true, false)) await channel.close();
  } finally {
    channel.abort();
    await channel.closed;
    memory?.close();
  }
}
