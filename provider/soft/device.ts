import { constants as bufferConstants } from 'node:buffer';
import { Pages } from '../../ffi/memory/memory.js';
import { attempt, toDatError } from '../../support/errors.js';
import { warnOfSlowPath } from '../../support/slow-path.js';
import type { AdapterAttributes } from '../attributes.js';
import type {
  CompletionQueue,
  CompletionQueueOptions,
  Device,
  DeviceChange,
  DeviceEvents,
  DeviceOptions,
  Domain,
  IncomingConnection,
  Listener,
  ListenOptions,
} from '../contract.js';
import type { Resolver, RouteOptions } from '../routes.js';
import { DescriptorSet } from '../sockets/descriptor-set.js';
import type { ReplySource } from '../work-ring.js';
import type { Allocation, PrivateAllocation } from '../work.js';
import { KeyTable } from './keys.js';
import * as limits from './limits.js';
import type { LinkDriver, LinkHost, LinkRequest } from './link.js';
import { SoftListener } from './listener.js';
import { SoftQueuePair } from './queue-pair.js';
import { SoftSharedQueue } from './receive-queue.js';
import { register } from './registration.js';
import { SoftResolver } from './resolver.js';
import {
  DATAGRAM_LIMITS,
  LookupService,
  SoftDatagramQueuePair,
  SoftDestination,
} from './udp/index.js';
import { SoftWindow } from './window.js';

export const IDENTITY = { name: 'soft', provider: 'soft', transport: 'software' } as const;

export type OpenLink = (host: LinkHost) => LinkDriver;

/** Completions go straight to the queue pair's `QueuePairEvents`, so this CQ stores no entries. */
export interface SoftCompletionQueue extends CompletionQueue {
  readonly onSolicited: (() => void) | undefined;
}

const OUTAGES: Partial<Record<DeviceChange, string>> = {
  'port-down': "the adapter's port is down",
  'device-failed': 'the adapter has failed',
  'device-removed': 'the adapter has been removed',
};

function noop(): void {
  // A software device has nothing to free or resize here.
}

const openDevices = new Set<SoftDevice>();

/**
 * Arms every link, which sends its delayed acknowledgements. Otherwise, if a process exits on
 * receiving a message, the peer's send would fail although it was delivered.
 */
function flushBeforeExit(): void {
  for (const device of openDevices) {
    for (const link of device.links) {
      link.arm();
      link.flush?.();
    }
  }
}

function describe(address: string, { iwarp }: DeviceOptions): AdapterAttributes {
  const extended = iwarp?.extensions !== false;
  const privateData = limits.MAX_PRIVATE_DATA;
  return {
    ...IDENTITY,
    address,
    devicePort: 1,
    maxQueueDepth: limits.MAX_QUEUE_DEPTH,
    maxSharedQueueDepth: limits.MAX_QUEUE_DEPTH,
    maxDispatcherCapacity: 1 << 24,
    maxSegments: limits.MAX_SEGMENTS,
    maxReadSegments: limits.MAX_SEGMENTS,
    maxReadsIn: limits.MAX_READS,
    maxReadsOut: limits.MAX_READS,
    maxMessageSize: limits.MAX_MESSAGE_SIZE,
    maxRegionSize: Math.min(bufferConstants.MAX_LENGTH, 2 ** 40),
    maxPrivateData: { connect: privateData, accept: privateData, reject: privateData },
    padsPrivateData: false,
    placesOnCompletion: extended,
    sendWaitsForReceive: extended,
    needsTargetProgress: true,
    directMemoryAccess: false,
    immediateData: extended,
    atomics: extended,
    solicitedNotification: true,
    zeroBasedRegions: true,
    windows: true,
    endpointWindows: true,
    enforcesWindowBounds: true,
    growsSharedQueues: true,
    sharesPorts: true,
    datagrams: DATAGRAM_LIMITS,
  };
}

/**
 * Opens the links, skipping with a warning any that fails, as when a sandbox forbids its system
 * calls. Throws only if the last link, the fallback, fails.
 */
function openLinks(links: readonly OpenLink[], host: LinkHost): LinkDriver[] {
  const opened: LinkDriver[] = [];
  for (const open of links) {
    try {
      opened.push(open(host));
    } catch (error) {
      if (open !== links.at(-1)) {
        warnOfSlowPath(
          'The soft adapter is using TCP, since it cannot set up shared memory',
          error,
        );
        continue;
      }
      for (const link of opened) link.close();
      throw error;
    }
  }
  return opened;
}

/**
 * The software counterpart of an `ibv_context`. It owns the links, the key table and the epoll set.
 */
export class SoftDevice implements Device {
  readonly attributes: AdapterAttributes;
  /** The open links, in the order in which a connection tries them. */
  readonly links: readonly LinkDriver[];
  readonly keys: KeyTable;
  /** The queue pairs on which `connect` or `accept` has been called. */
  readonly queuePairs = new Set<SoftQueuePair>();
  readonly listeners = new Set<SoftListener>();
  readonly services = new Set<LookupService>();
  /** The connection requests that have been neither accepted nor rejected. */
  readonly requests = new Set<LinkRequest>();
  /** Why no connection can be made, after an injected fault such as a port going down. */
  outage: string | undefined = undefined;
  readonly descriptors: DescriptorSet;
  private turnsUnpolled = 0;
  private pollDue = false;
  /** The link that is polling connections, if only one is. Any `wake` clears it. */
  private soleLink: LinkDriver | undefined = undefined;
  private closed = false;

  constructor(
    address: string,
    readonly options: DeviceOptions,
    links: readonly OpenLink[],
    private readonly events: DeviceEvents,
  ) {
    const wake = (): void => {
      this.soleLink = undefined;
      events.wake();
    };
    const descriptors = new DescriptorSet(() => {
      this.pollDue = true;
      wake();
    });
    this.attributes = describe(address, options);
    this.descriptors = descriptors;
    try {
      this.links = openLinks(links, { options, address, descriptors, wake });
    } catch (error) {
      descriptors.close();
      throw error;
    }
    this.keys = new KeyTable(this.links);
    if (openDevices.size === 0) process.on('exit', flushBeforeExit);
    openDevices.add(this);
  }

  allocate(length: number): Allocation {
    return this.allocatePages(length, true);
  }

  allocatePrivate(length: number): PrivateAllocation {
    return this.allocatePages(length, false);
  }

  private allocatePages(length: number, isForUser: boolean): PrivateAllocation {
    try {
      for (const link of this.links) {
        const allocation = link.allocate?.(length, isForUser);
        if (allocation !== undefined) return allocation;
      }
      return new Pages(length, undefined, isForUser);
    } catch (error) {
      throw toDatError(`allocate ${length} bytes`, error);
    }
  }

  createDomain(): Domain {
    const domain: Domain = {
      register: (memory, options) => register(this.keys, domain, memory, options),
      createWindow: ({ scoped }) => new SoftWindow(this.keys, domain, scoped),
      createSharedQueue: () => new SoftSharedQueue(),
      createQueuePair: (options, events) => new SoftQueuePair(this, domain, options, events),
      datagrams: {
        createQueuePair: (options, events) =>
          attempt(
            'create a datagram endpoint',
            () => new SoftDatagramQueuePair(this, options, events),
          ),
        createDestination: (peer) => new SoftDestination(peer),
      },
      close: noop,
    };
    return domain;
  }

  createCompletionQueue({ onSolicited }: CompletionQueueOptions): SoftCompletionQueue {
    return {
      onSolicited,
      poll: () => void this.progress(),
      replySource: () => this.replySource(),
      resize: noop,
      close: noop,
    };
  }

  listen(options: ListenOptions, onRequest: (request: IncomingConnection) => void): Listener {
    if (options.portSpace !== 'udp') return new SoftListener(this, options, onRequest);
    const local = { address: options.address ?? this.attributes.address, port: options.port };
    const action = `listen on UDP port ${local.port} of ${local.address}`;
    return attempt(action, () => new LookupService(this, local, onRequest));
  }

  createResolver(options: RouteOptions): Resolver {
    const { localAddress = this.attributes.address, localPort = 0 } = options;
    return attempt(
      `bind to port ${localPort} of ${localAddress}`,
      () => new SoftResolver(this, options),
    );
  }

  progress(): boolean {
    const { soleLink } = this;
    const turns = ++this.turnsUnpolled;
    return soleLink !== undefined && turns < soleLink.pollInterval
      ? soleLink.progress()
      : this.progressAll();
  }

  private replySource(): ReplySource | undefined {
    const { soleLink } = this;
    // Each call counts as a turn, so that an endless exchange does not starve the other connections.
    if (soleLink === undefined || ++this.turnsUnpolled >= soleLink.pollInterval) return undefined;
    return soleLink.replySource?.();
  }

  private progressAll(): boolean {
    if (this.closed) return false;
    const { links } = this;
    let worked = false;
    let pollInterval = 0;
    let soleLink;
    for (let index = 0; index < links.length; index++) {
      const link = links[index];
      if (link.progress()) worked = true;
      if (link.pollInterval === 0) continue;
      soleLink = pollInterval === 0 ? link : undefined;
      if (pollInterval === 0 || link.pollInterval < pollInterval) pollInterval = link.pollInterval;
    }
    this.soleLink = soleLink;
    // epoll costs a system call. When a link has just found work, put off the poll so that the work
    // is delivered first, but by at most one more interval.
    const due = this.turnsUnpolled >= (worked ? 2 * pollInterval : pollInterval);
    // A link's work is usually what woke us. If not, the event loop reports the set again.
    if (worked) this.pollDue = false;
    return ((due || this.pollDue) && this.poll()) || worked;
  }

  arm(): boolean {
    if (this.closed) return false;
    const { links } = this;
    let worked = false;
    for (let index = 0; index < links.length; index++) if (links[index].arm()) worked = true;
    // The epoll set needs no last poll: it is level-triggered, and the event loop watches it.
    return worked;
  }

  inject(change: DeviceChange): void {
    const outage = OUTAGES[change];
    if (change === 'port-up') this.outage = undefined;
    this.events.changed(change);
    if (outage === undefined) return;
    this.outage = outage;
    for (const queuePair of this.queuePairs) queuePair.abort(outage);
  }

  close(): void {
    if (this.closed) return;
    this.closed = true;
    this.soleLink = undefined;
    openDevices.delete(this);
    if (openDevices.size === 0) process.off('exit', flushBeforeExit);
    for (const listener of this.listeners) listener.close();
    for (const service of this.services) service.release();
    for (const request of this.requests) request.drop();
    this.requests.clear();
    for (const queuePair of this.queuePairs) queuePair.close();
    for (const link of this.links) link.close();
    this.descriptors.close();
  }

  private poll(): boolean {
    this.turnsUnpolled = 0;
    this.pollDue = false;
    return this.descriptors.poll();
  }
}
