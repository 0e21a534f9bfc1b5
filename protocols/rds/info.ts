/** A snapshot of this thread's RDS state, as plain data, like the output of `rds-info`. */
import type { Link } from '../../dat/index.js';
import type { FullAddress, ServiceAddress } from './address.js';
import type { Connection, ConnectionState } from './connection.js';
import { counters, type Counters } from './counters.js';
import type { Host } from './host.js';
import { hosts } from './hosts.js';
import type { Sender } from './sender.js';
import { type Socket, sockets } from './socket.js';

export interface DeviceInfo {
  readonly address: string;
  readonly servicePort: number;
  readonly adapter: string;
  /** Whether the device is there: `false` from its removal until its return. */
  readonly present: boolean;
  /** Registered frame buffers: those in the rings of links, and those pooled for later links. */
  readonly fragments: { readonly inUse: number; readonly idle: number };
  /** Registrations of the local memory of reads and writes: posted, and kept in the cache. */
  readonly registrations: { readonly inUse: number; readonly idle: number };
  /** Regions that are open to peers. */
  readonly regions: number;
}

export interface ConnectionInfo {
  readonly local: ServiceAddress;
  readonly remote: ServiceAddress;
  readonly typeOfService: number;
  readonly state: ConnectionState;
  /** What carries the connection, while it is connected. */
  readonly link: Link | undefined;
  /**
   * The send credits, in frames; `undefined` unless the connection has a link that uses credits.
   */
  readonly credits: number | undefined;
  readonly nextSendSequence: number;
  readonly nextReceiveSequence: number;
  /** Messages in the send buffers that have not been transmitted. */
  readonly unsent: number;
  /** Messages that have been transmitted, and not yet acknowledged. */
  readonly unacknowledged: number;
  /** Why the last link, or the last attempt at one, ended. */
  readonly lastError: string | undefined;
}

export interface SocketInfo extends FullAddress {
  readonly typeOfService: number;
  readonly sendBufferSize: number;
  readonly receiveBufferSize: number;
  /** Unacknowledged bytes, over all destinations. A message counts as at least 256 bytes. */
  readonly sendBuffered: number;
  /** Unread bytes. A message counts as at least 256 bytes. */
  readonly receiveBuffered: number;
  readonly congested: boolean;
}

export interface Info {
  readonly devices: DeviceInfo[];
  readonly connections: ConnectionInfo[];
  readonly sockets: SocketInfo[];
  readonly counters: Counters;
}

/**
 * Describes this thread's devices, connections and bound sockets, as `rds-info` does the kernel's.
 */
export function info(): Info {
  return {
    devices: [...hosts].map(describeDevice),
    connections: [...hosts].flatMap((host) =>
      [...host.connections].map((connection) => describeConnection(host, connection)),
    ),
    sockets: [...sockets].map(describeSocket),
    counters: { ...counters },
  };
}

function usageOf(
  { inUse, idle }: DeviceInfo['fragments'] = { inUse: 0, idle: 0 },
): DeviceInfo['fragments'] {
  return { inUse, idle };
}

function describeDevice({ address, servicePort, adapterName, device, regions }: Host): DeviceInfo {
  return {
    address,
    servicePort,
    adapter: adapterName,
    present: device !== undefined,
    fragments: usageOf(device?.fragments),
    registrations: usageOf(device?.registrations),
    regions: regions.size,
  };
}

function describeConnection(host: Host, connection: Connection): ConnectionInfo {
  const { peer, state, link, sendQueue } = connection;
  return {
    local: { address: host.address, servicePort: host.servicePort },
    remote: { address: peer.address, servicePort: peer.servicePort },
    typeOfService: peer.typeOfService,
    state,
    link: link?.endpoint.link,
    credits: link?.transmitter.usesCredits ? link.transmitter.sendCredits : undefined,
    nextSendSequence: sendQueue.nextSendSequence,
    nextReceiveSequence: connection.nextReceiveSequence,
    unsent: sendQueue.unsent,
    unacknowledged: sendQueue.unacknowledged,
    lastError: connection.lastError,
  };
}

function describeSocket(socket: Socket): SocketInfo {
  const { receiver, typeOfService } = socket;
  const sender = socket.sender as Sender;
  return {
    ...socket.address(),
    typeOfService,
    sendBufferSize: sender.bufferSize,
    receiveBufferSize: receiver.bufferSize,
    sendBuffered: sender.buffered,
    receiveBuffered: receiver.buffered,
    congested: receiver.congested,
  };
}
