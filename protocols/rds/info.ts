/** A snapshot of this thread's RDS, as plain data: what `rds-info` shows of the kernel's. */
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
  /** `false` from the device's removal until its return. */
  readonly present: boolean;
  /** Frames' worth of registered memory, in links and kept for the next. */
  readonly fragments: { readonly inUse: number; readonly idle: number };
  /** Registrations of the local side of RDMA, likewise. */
  readonly registrations: { readonly inUse: number; readonly idle: number };
  /** Regions that are open to peers. */
  readonly regions: number;
}

export interface ConnectionInfo {
  readonly local: ServiceAddress;
  readonly remote: ServiceAddress;
  readonly typeOfService: number;
  readonly state: ConnectionState;
  /** These two are there while it is connected, `credits` only if the link uses them. */
  readonly link: Link | undefined;
  readonly credits: number | undefined;
  readonly nextSendSequence: number;
  readonly nextReceiveSequence: number;
  /** Messages that have not been transmitted, and those that have but are not acknowledged. */
  readonly unsent: number;
  readonly unacknowledged: number;
  /** Why the last link, or the last attempt at one, ended. */
  readonly lastError: string | undefined;
}

export interface SocketInfo extends FullAddress {
  readonly typeOfService: number;
  readonly sendBufferSize: number;
  readonly receiveBufferSize: number;
  /** Unacknowledged bytes for all destinations, and unread bytes. A message counts 256 or more. */
  readonly sendBuffered: number;
  readonly receiveBuffered: number;
  readonly congested: boolean;
}

export interface Info {
  readonly devices: DeviceInfo[];
  readonly connections: ConnectionInfo[];
  readonly sockets: SocketInfo[];
  readonly counters: Counters;
}

/** Describes the bound sockets of this thread, and what lies under them. */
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

function describeDevice({ address, servicePort, adapterName, device, regions }: Host): DeviceInfo {
  const [fragments, registrations] = [device?.fragments, device?.registrations].map((pool) => ({
    inUse: pool?.inUse ?? 0,
    idle: pool?.idle ?? 0,
  }));
  return {
    ...{ address, servicePort, adapter: adapterName, present: device !== undefined },
    ...{ fragments, registrations, regions: regions.size },
  };
}

function describeConnection(host: Host, connection: Connection): ConnectionInfo {
  const { peer, state, link, outbox } = connection;
  return {
    local: { address: host.address, servicePort: host.servicePort },
    remote: { address: peer.address, servicePort: peer.servicePort },
    typeOfService: peer.typeOfService,
    state,
    link: link?.endpoint.link,
    credits: link?.transmitter.flowControl ? link.transmitter.credits : undefined,
    nextSendSequence: outbox.nextSequence,
    nextReceiveSequence: connection.nextExpected,
    unsent: outbox.unsent,
    unacknowledged: outbox.unacknowledged,
    lastError: connection.lastError,
  };
}

function describeSocket(socket: Socket): SocketInfo {
  const { inbox, typeOfService } = socket;
  const sender = socket.sender as Sender;
  return {
    ...socket.address(),
    typeOfService,
    sendBufferSize: sender.bufferSize,
    receiveBufferSize: inbox.bufferSize,
    sendBuffered: sender.buffered,
    receiveBuffered: inbox.buffered,
    congested: inbox.congested,
  };
}
