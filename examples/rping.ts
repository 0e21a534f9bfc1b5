/**
 * An RDMA ping-pong that interoperates with rdma-core's `rping`, as client or as server.
 *
 * In each round the client advertises a buffer, which the server reads, and then another, into
 * which the server writes the same text. The server sends a go-ahead message after each.
 */
import { parseArgs } from 'node:util';
import { firstValueFrom } from 'rxjs';
import {
  type CompletionEvent,
  type Endpoint,
  type InterfaceAdapter,
  listAdapters,
  type LocalMemoryRegion,
  type ProtectionZone,
  RemoteSegment,
} from 'udapl';
import { integer, peerText, runProgram } from './program.js';

const USAGE = `give -s or -c
  rping -s [-a address] [-p port] [-C count] [-S size] [-v]
  rping -c -a address [-p port] [-C count] [-S size] [-V] [-v]
-V checks the data and -v prints it. UDAPL_ADAPTER chooses the adapter.`;

const MESSAGE_SIZE = 16;

interface Settings {
  readonly host: string | undefined;
  readonly port: number;
  readonly count: number;
  readonly size: number;
  readonly validate: boolean;
  readonly verbose: boolean;
}

/** rping's 16-byte control messages: address, rkey and length, big-endian. The ends alternate. */
class ControlMessages {
  readonly endpoint: Endpoint;
  private readonly incoming = Buffer.alloc(MESSAGE_SIZE);
  private readonly outgoing = Buffer.alloc(MESSAGE_SIZE);
  private readonly receiveRegion: LocalMemoryRegion;
  private readonly sendRegion: LocalMemoryRegion;
  private postedReceive: Promise<CompletionEvent>;

  constructor(zone: ProtectionZone) {
    this.endpoint = zone.createEndpoint({ maxReadsIn: 1, maxReadsOut: 1 });
    this.receiveRegion = zone.register(this.incoming);
    this.sendRegion = zone.register(this.outgoing);
    this.postedReceive = this.endpoint.receive(this.receiveRegion);
  }

  /** With no segment it sends a go-ahead. If the send fails, so does the next `receive`. */
  send(segment?: RemoteSegment): void {
    this.outgoing.writeBigUInt64BE(segment?.address ?? 0n, 0);
    this.outgoing.writeUInt32BE(segment?.key ?? 0, 8);
    this.outgoing.writeUInt32BE(segment?.length ?? 0, 12);
    void this.endpoint.send(this.sendRegion);
  }

  async receive(): Promise<RemoteSegment> {
    const { length } = await this.postedReceive;
    if (length !== MESSAGE_SIZE) throw new Error(`the peer sent ${length} bytes, so is not rping`);
    const segment = RemoteSegment.from({
      address: this.incoming.readBigUInt64BE(0),
      key: this.incoming.readUInt32BE(8),
      length: this.incoming.readUInt32BE(12),
    });
    this.postedReceive = this.endpoint.receive(this.receiveRegion);
    return segment;
  }
}

async function client(adapter: InterfaceAdapter, settings: Settings): Promise<void> {
  const { host, port, count, size } = settings;
  if (host === undefined) throw new Error("a client needs the server's address: -a");
  const zone = adapter.createProtectionZone();
  const source = zone.allocate(size, { access: ['remote-read'] });
  const sink = zone.allocate(size, { access: ['remote-write'] });
  const server = new ControlMessages(zone);
  await server.endpoint.connect({ host, port });

  for (let round = 0; round < count; round++) {
    writePing(source.bytes, round);
    for (const buffer of [source, sink]) {
      server.send(buffer.remote());
      await server.receive();
    }
    if (settings.validate && Buffer.compare(source.bytes, sink.bytes) !== 0) {
      throw new Error(`data mismatch in round ${round}`);
    }
    if (settings.verbose) console.log(`ping data: ${peerText(sink.bytes)}`);
  }
  await server.endpoint.disconnect();
}

/** A C string: the round's number, then characters that cycle from 'A' to 'z'. */
function writePing(bytes: Uint8Array, round: number): void {
  const { written } = new TextEncoder().encodeInto(`rdma-ping-${round}: `, bytes);
  for (let i = written; i < bytes.length; i++) bytes[i] = 65 + ((round + i - written) % 58);
  bytes[bytes.length - 1] = 0;
}

async function server(adapter: InterfaceAdapter, settings: Settings): Promise<void> {
  const { host, port, count, size } = settings;
  const zone = adapter.createProtectionZone();
  const buffer = zone.allocate(size);
  const client = new ControlMessages(zone);
  const { endpoint } = client;
  const listener = adapter.listen({ host, port, endpoint });
  console.log(`listening on ${listener.address} port ${listener.port}`);
  await (await firstValueFrom(listener.requests$)).accept();

  for (let round = 0; ; round++) {
    let source;
    try {
      source = await client.receive();
    } catch (error) {
      // A client that has finished disconnects between rounds.
      if (endpoint.state !== 'disconnected' || endpoint.error !== undefined) throw error;
      if (count === Infinity || round >= count) return;
      throw new Error(`the client left after ${round} of ${count} rounds`, { cause: error });
    }
    if (source.length > size) throw new Error(`the client's size is ${source.length}; raise -S`);
    const ping = buffer.segment(0, source.length);
    await endpoint.read(ping, source);
    if (settings.verbose) console.log(`server ping data: ${peerText(ping.bytes)}`);
    client.send();

    const sink = await client.receive();
    const end = ping.bytes.indexOf(0);
    await endpoint.write(end === -1 ? ping : ping.slice(0, end + 1), sink);
    client.send();
  }
}

/** Like the original, a server uses the device that has the address it is to listen on. */
function adapterWith(address: string | undefined): string | undefined {
  if (address === undefined || process.env.UDAPL_ADAPTER) return undefined;
  return listAdapters().find(({ ports }) => ports.some((port) => port.addresses.includes(address)))
    ?.name;
}

await runProgram('rping', async (openAdapter) => {
  const { values } = parseArgs({
    options: {
      server: { short: 's', type: 'boolean', default: false },
      client: { short: 'c', type: 'boolean', default: false },
      address: { short: 'a', type: 'string' },
      port: { short: 'p', type: 'string', default: '7174' },
      count: { short: 'C', type: 'string', default: '0' },
      size: { short: 'S', type: 'string', default: '64' },
      validate: { short: 'V', type: 'boolean', default: false },
      verbose: { short: 'v', type: 'boolean', default: false },
    },
  });
  if (values.server === values.client) throw new Error(USAGE);
  const settings = {
    host: values.address,
    port: integer('-p', values.port, 0, 65535),
    count: integer('-C', values.count, 0, 2 ** 31) || Infinity,
    size: integer('-S', values.size, 1, 65535),
    validate: values.validate,
    verbose: values.verbose,
  };
  if (values.server) await server(openAdapter(adapterWith(settings.host)), settings);
  else await client(openAdapter(), settings);
});
