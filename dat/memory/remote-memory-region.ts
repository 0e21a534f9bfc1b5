import type { Window } from '../../provider/work.js';
import { rejection, type WaitOptions } from '../../runtime/pending.js';
import {
  checkObject,
  invalidParameter,
  invalidState,
  readOptions,
  unsupported,
} from '../../support/arguments.js';
import { DatError } from '../../support/errors.js';
import { AdapterResource, checkResource } from '../adapter/resource.js';
import type { Endpoint } from '../endpoint/endpoint.js';
import {
  KNOWN_OPTIONS,
  modeOf,
  type ReportOptions,
  type RequestOptions,
  setMode,
} from '../endpoint/operations.js';
import { Report, type Work } from '../endpoint/work.js';
import { accessBits, type LocalMemoryRegion, type RemoteAccess } from './local-memory-region.js';
import type { ProtectionZone } from './protection-zone.js';
import { RemoteSegment } from './remote-segment.js';
import { EMPTY_SEGMENT, readMemory, type Segment } from './segment.js';

export interface RemoteRegionOptions {
  /**
   * Makes the key valid through this endpoint alone, and lets its peer invalidate the key, as with
   * a type 2 memory window.
   */
  readonly endpoint?: Endpoint;
}

export interface BindOptions extends RequestOptions {
  /** What the peer may do with the key. By default, read. */
  readonly access?: readonly RemoteAccess[];
}

/** What a remote region is bound to. */
export interface Binding {
  readonly segment: Segment;
  readonly access: readonly RemoteAccess[];
  readonly remote: RemoteSegment;
}

/**
 * A window that gives a peer access to part of a local region, under a key that is cheap to rebind
 * and to revoke: DAT's RMR, a verbs memory window (`ibv_mw`). A bind is posted to an endpoint like
 * a send, and that endpoint's later requests wait for the bind. The properties are those of
 * `dat_rmr_query`, and `close()` is `dat_rmr_free` or `ibv_dealloc_mw`.
 */
export class RemoteMemoryRegion extends AdapterResource {
  readonly zone: ProtectionZone;
  readonly endpoint: Endpoint | undefined;
  private window: Window | undefined;
  private current: Binding | undefined = undefined;
  private bindsOutstanding = 0;
  /** The endpoint that the outstanding binds were posted to. */
  private bindingEndpoint: Endpoint | undefined = undefined;

  /** @internal */
  constructor(zone: ProtectionZone, options: RemoteRegionOptions) {
    super('remote-region', zone.adapter);
    this.zone = zone;
    const scoped = options.endpoint !== undefined;
    if (scoped) this.checkEndpoint(options.endpoint);
    const attribute = scoped ? 'endpointWindows' : 'windows';
    if (!this.adapter.attributes[attribute] || zone.domain.createWindow === undefined) {
      throw unsupported(this.adapter.name, 'this kind of remote region', attribute);
    }
    this.endpoint = options.endpoint;
    this.window = zone.domain.createWindow({ scoped });
    zone.useCount++;
    this.finishOpening();
  }

  /** The last bind that completed, unless it has been unbound or invalidated since. */
  get binding(): Binding | undefined {
    return this.current;
  }

  /**
   * Grants the peer access to a segment under a new key: `dat_rmr_bind`, `ibv_bind_mw` or
   * `IBV_WR_BIND_MW`. The old key is invalid once this has resolved.
   */
  bind(
    endpoint: Endpoint,
    segment: Segment | LocalMemoryRegion,
    options: BindOptions & WaitOptions = {},
  ): Promise<RemoteSegment> {
    const memory = readMemory(segment) as typeof segment;
    return this.request('bind', endpoint, options, (work, read) => {
      this.describe(work, endpoint, required(memory), read);
    });
  }

  /**
   * Like `bind`, but it completes on the dispatcher. The new key can be sent on the same endpoint
   * at once.
   */
  postBind(
    endpoint: Endpoint,
    segment: Segment | LocalMemoryRegion,
    options: BindOptions & ReportOptions = {},
  ): RemoteSegment {
    const memory = readMemory(segment) as typeof segment;
    options = readPostOptions(options);
    const work = this.nextRequest(endpoint);
    this.describe(work, endpoint, required(memory), options);
    const { segment: bound } = work;
    endpoint.postRequest(work);
    return remoteSegmentOf(bound, work.remoteKey);
  }

  /** Invalidates the key, as `dat_rmr_bind` or `ibv_bind_mw` with a length of 0 does. */
  unbind(endpoint: Endpoint, options: RequestOptions & WaitOptions = {}): Promise<void> {
    return this.request('unbind', endpoint, options, (work, read) => {
      this.describe(work, endpoint, undefined, read);
    });
  }

  /** Like `unbind`, but it completes on the dispatcher. */
  postUnbind(endpoint: Endpoint, options: RequestOptions & ReportOptions = {}): void {
    options = readPostOptions(options);
    const work = this.nextRequest(endpoint);
    this.describe(work, endpoint, undefined, options);
    endpoint.postRequest(work);
  }

  private request<T>(
    call: 'bind' | 'unbind',
    endpoint: Endpoint,
    options: BindOptions & WaitOptions,
    describe: (work: Work, options: BindOptions) => void,
  ): Promise<T> {
    try {
      options = readOptions(call, options, KNOWN_OPTIONS[call] as never[]);
      this.checkCanBind(endpoint);
    } catch (error) {
      return rejection(error);
    }
    return endpoint.request(call, options, (work) => describe(work, options));
  }

  private nextRequest(endpoint: Endpoint): Work {
    this.checkCanBind(endpoint);
    endpoint.queues.setup.options.requests?.checkCarries('rmr-bind', 'The requests');
    return endpoint.nextRequest();
  }

  private checkEndpoint(endpoint: Endpoint): void {
    checkResource('endpoint', endpoint, 'endpoint', this.adapter);
    if (endpoint.zone !== this.zone) {
      throw new DatError('DAT_PROTECTION_VIOLATION', 'The endpoint is in another protection zone');
    }
  }

  private checkCanBind(endpoint: Endpoint): void {
    this.checkOpen();
    this.checkEndpoint(endpoint);
    if (this.endpoint !== undefined && endpoint !== this.endpoint) {
      throw new DatError('DAT_INVALID_PARAMETER', 'The region was made for another endpoint');
    }
    // Binds on two send queues have no order, so it would be unknown which key is the valid one.
    if (this.bindsOutstanding > 0 && endpoint !== this.bindingEndpoint) {
      throw invalidState('A bind of this region is outstanding on another endpoint; wait for it');
    }
  }

  /**
   * Checks the arguments, and fills in the work request of a bind or, without `memory`, an unbind.
   */
  private describe(
    work: Work,
    endpoint: Endpoint,
    memory: Segment | LocalMemoryRegion | undefined,
    options: BindOptions,
  ): void {
    work.setLocal('bind', memory ?? EMPTY_SEGMENT, 1);
    const { segment } = work;
    if (memory !== undefined && segment.length === 0) {
      throw invalidParameter('The length of a segment to bind', 'above 0 (see unbind)', 0);
    }
    const { maxWindowSize = Infinity } = this.adapter.attributes;
    if (segment.length > maxWindowSize) {
      const message = `${segment.length} bytes is more than the adapter's ${maxWindowSize}`;
      throw new DatError('DAT_LENGTH_ERROR', `${message} for one remote region; use several`);
    }
    const { access = ['remote-read'] } = options;
    work.access = memory === undefined ? 0 : accessBits(access, segment.region.readOnly);
    work.window = this.window;
    work.remoteKey = 0;
    setMode(work, modeOf(options), options.cookie);
    const granted = [...access];
    this.bindingEndpoint = endpoint;
    this.bindsOutstanding++;
    work.report |= Report.hooked;
    work.finish = ({ status, remoteKey }) => {
      this.bindsOutstanding--;
      if (status !== 'success') return undefined;
      const remote = memory && remoteSegmentOf(segment, remoteKey);
      this.setBinding(remote && { segment, access: granted, remote });
      return remote;
    };
  }

  /**
   * @internal Records the binding, which keeps its local region open, and indexes it by its key.
   */
  setBinding(binding: Binding | undefined): void {
    const { boundRegions } = this.adapter;
    if (this.current !== undefined) {
      this.current.segment.region.boundWindows--;
      boundRegions.delete(this.current.remote.key);
    }
    this.current = binding;
    if (binding === undefined) return;
    binding.segment.region.boundWindows++;
    boundRegions.set(binding.remote.key, this);
  }

  /** @internal */
  protected override usedBy(): string | undefined {
    return this.bindsOutstanding > 0 ? 'a bind; wait for it, or close its endpoint' : undefined;
  }

  /** @internal */
  override detach(): void {
    this.window?.close();
    this.window = undefined;
    this.setBinding(undefined);
  }

  /** @internal */
  protected override release(): void {
    this.zone.useCount--;
    super.release();
  }
}

/**
 * Copies the options of `postBind` or `postUnbind`, so that no getter runs later. Unknown options
 * are ignored, as in `postSend`.
 */
function readPostOptions(options: BindOptions & ReportOptions): BindOptions & ReportOptions {
  const { cookie, fence, suppress, unsignalled, access } = checkObject('a bind', options);
  const copy = Array.isArray(access) ? access.slice() : access;
  return { cookie, fence, suppress, unsignalled, access: copy };
}

function required<T>(memory: T | undefined): T {
  if (memory !== undefined) return memory;
  throw invalidParameter('The memory to bind', 'a segment or a region (see unbind)', memory);
}

function remoteSegmentOf({ span }: Segment, key: number): RemoteSegment {
  const { registration, offset, length } = span;
  return RemoteSegment.from({
    address: registration.remoteAddress + offset,
    length,
    key: key >>> 0,
  });
}
