/** An open device: an `ibv_context` on one port, with its event channels and connection manager. */
import { Pages } from '../../ffi/memory/memory.js';
import { destroy } from '../../ffi/ownership.js';
import { verbs } from '../../ffi/rdma/verbs.js';
import { Alarms } from '../../runtime/alarms.js';
import { attempt } from '../../support/errors.js';
import type { AdapterAttributes } from '../attributes.js';
import type * as Contract from '../contract.js';
import type { Resolver, RouteOptions } from '../routes.js';
import type { Allocation, PrivateAllocation } from '../work.js';
import { AsyncEvents } from './async-events.js';
import { created, downcast } from './calls.js';
import { CmManager } from './cm-manager.js';
import type { CmChannel } from './cm.js';
import { CompletionChannel } from './completion-channel.js';
import { VerbsCompletionQueue } from './completion-queue.js';
import { CompletionRouter } from './completion-router.js';
import type { Context } from './context.js';
import { type OpenedDevice, openDevice } from './discovery.js';
import { VerbsDomain } from './domain.js';
import { EventDescriptors } from './event-descriptors.js';
import { queryLocalPort } from './local-port.js';
import type { ConnectionManager } from './manager.js';
import { type Profile, profileOf } from './profile.js';
import type { VerbsQueuePair } from './queue-pair.js';
import { Reaper } from './reaper.js';
import { Sentinel } from './sentinel.js';
import { SocketManager, withSocketLimits } from './socket-cm/manager.js';

/**
 * Turns between checks of the event descriptors. A check is a system call, which costs as much as
 * several CQ polls.
 */
const TURNS_PER_CHECK = 64;

/** At 32 bytes each, enough entries to reach past the offset of `refusesOneOffset`. */
const FILLER_ENTRIES = 32_768;

function profileWithManager(name: string, opened: OpenedDevice): Profile {
  const { connectionManager } = opened;
  const base = profileOf(name, opened);
  const profile = { ...base, attributes: { ...base.attributes, connectionManager } };
  return connectionManager === 'socket' ? withSocketLimits(profile) : profile;
}

export class VerbsDevice implements Contract.Device, Context {
  readonly attributes: AdapterAttributes;
  readonly handle: number;
  readonly profile: Profile;
  readonly router = new CompletionRouter();
  readonly channel: CompletionChannel;
  readonly asyncEvents: AsyncEvents;
  readonly manager: ConnectionManager;
  readonly alarms = new Alarms();
  readonly reaper = new Reaper();
  readonly queuePairs = new Set<VerbsQueuePair>();

  private readonly descriptors: EventDescriptors;
  /** Clean-up steps, run in reverse order. */
  private readonly teardown: (() => unknown)[] = [];
  private turnsToCheck = TURNS_PER_CHECK;
  private lost = false;
  private closed = false;

  constructor(
    name: string,
    options: Contract.DeviceOptions,
    private readonly events: Contract.DeviceEvents,
  ) {
    const opened = openDevice(name, options);
    this.handle = opened.context;
    this.teardown.push(() => destroy('context', this.handle));
    this.profile = profileWithManager(name, opened);
    this.attributes = this.profile.attributes;
    const { devicePort } = this.attributes;
    try {
      if (this.profile.refusesOneOffset) attempt(`open ${name}`, () => this.fillLowOffsets());
      this.asyncEvents = new AsyncEvents(this.handle, devicePort, (change) => this.changed(change));
      this.channel = attempt(
        `open ${name}`,
        () => new CompletionChannel(this.handle, () => events.wake()),
      );
      this.teardown.push(() => destroy('completion-channel', this.channel.handle));
      this.manager = attempt(`open ${name}`, () => this.openManager(opened));
      this.teardown.push(() => this.manager.close());
      const readers = this.manager.sentinel ? [this.manager.sentinel.channel] : [];
      this.descriptors = new EventDescriptors([this.channel, this.asyncEvents, ...readers]);
      this.teardown.push(() => this.descriptors.close());
    } catch (error) {
      this.release();
      throw error;
    }
  }

  get cm(): CmChannel {
    return downcast(this.manager, CmManager).sentinel.channel;
  }

  allocate(length: number): Allocation {
    return attempt(`allocate ${length} bytes`, () => Pages.forPinning(length, true));
  }

  allocatePrivate(length: number): PrivateAllocation {
    return attempt(`allocate ${length} bytes`, () => Pages.forPinning(length, false));
  }

  createDomain(): Contract.Domain {
    return attempt('create a protection domain', () => new VerbsDomain(this));
  }

  createCompletionQueue(options: Contract.CompletionQueueOptions): Contract.CompletionQueue {
    const action = `create a completion queue of ${options.capacity} entries`;
    return attempt(action, () => new VerbsCompletionQueue(this, options));
  }

  listen(
    options: Contract.ListenOptions,
    onRequest: (request: Contract.IncomingConnection) => void,
  ): Contract.Listener {
    return this.manager.listen(options, onRequest);
  }

  createResolver(options: RouteOptions): Resolver {
    return this.manager.createResolver(options);
  }

  progress(): boolean {
    const found = this.channel.progress();
    return this.checkEvents() || found;
  }

  checkEvents(): boolean {
    // While no CQ is being polled the system call delays no message, so it is made on every turn.
    if (--this.turnsToCheck > 0 && !this.channel.idle) return false;
    this.turnsToCheck = TURNS_PER_CHECK;
    if (this.closed) return false;
    this.alarms.ringOverdue();
    const found = this.descriptors.check();
    return this.manager.poll?.() === true || found;
  }

  arm(): boolean {
    return this.channel.arm();
  }

  close(): void {
    if (this.closed) return;
    this.closed = true;
    this.manager.sentinel?.channel.read();
    this.reaper.whenSafe(() => this.release());
  }

  private release(): void {
    for (const step of this.teardown.splice(0).reverse()) step();
  }

  /** The kernel hands out the lowest free offset, so an unused first CQ keeps all queues above its own. */
  private fillLowOffsets(): void {
    const queue = verbs().ibv_create_cq(this.handle, FILLER_ENTRIES, 0, 0, 0);
    created('completion-queue', 'ibv_create_cq', queue);
    this.teardown.push(() => destroy('completion-queue', queue));
  }

  private openManager({ connectionManager, port }: OpenedDevice): ConnectionManager {
    const { handle, profile } = this;
    const { name, address } = this.attributes;
    const onChange = (change: Contract.DeviceChange): void => this.changed(change);
    if (connectionManager === 'rdma-cm')
      return new CmManager(this, new Sentinel(name, address, onChange));
    const sentinel = Sentinel.ifPossible(name, port.info.addresses.at(0), onChange);
    return new SocketManager(profile, () => queryLocalPort(handle, profile), sentinel);
  }

  private changed(change: Contract.DeviceChange): void {
    if (this.lost || this.closed) return;
    const removed = change === 'device-removed';
    this.lost = removed || change === 'device-failed';
    this.events.changed(change);
    for (const queuePair of this.queuePairs) {
      if (this.lost) queuePair.break(removed ? 'the device was removed' : 'the device failed');
      else if (change === 'port-down') queuePair.checkHealth();
    }
  }
}
