/**
 * The rdma_cm state machine of one RC queue pair. Any state can also go straight to `ended`.
 *
 *     idle --+--> resolving --> connecting --+--> connected --+--> disconnecting --+--> ended
 *            +--> accepting -----------------+                +--> draining -------+
 *                                                      the peer disconnects
 */
import { unreadBytes } from '../../ffi/libc/socket-diag.js';
import { CmEventType } from '../../ffi/rdma/rdmacm.js';
import type { Alarm } from '../../runtime/alarms.js';
import type { ConnectionEnd } from '../../support/connection-end.js';
import type { ConnectionParameters, DialParameters } from '../../support/connection-options.js';
import type { SocketAddress } from '../attributes.js';
import type { IncomingConnection, QueuePairOptions } from '../contract.js';
import type { Resolver } from '../routes.js';
import { chooseRoute, sourcesFor, whyNoSource } from './addresses.js';
import { createId, FREE_PORT_TRIES, isPortInUse } from './binding.js';
import { downcast } from './calls.js';
import {
  type CmEvent,
  type CmId,
  type ConnParam,
  type ReadDepths,
  RESOLVE_TIMEOUT_MS,
} from './cm.js';
import type { Context } from './context.js';
import { connectErrorOf, connectFailureOf } from './failures.js';
import { VerbsIncomingConnection } from './listener.js';
import {
  connectionInfoOf,
  type ConnectionOwner,
  DISCONNECT_TIMEOUT_MS,
  INFINITE_RNR_RETRY,
  type ManagedConnection,
  MAX_RETRY_COUNT,
  PEER_DISCONNECTED,
  WE_DISCONNECTED,
} from './manager.js';
import type { NativeQueuePair } from './native-queue-pair.js';
import { RequestDrain } from './request-drain.js';
import { VerbsResolver } from './resolver.js';

/** How long an iWARP disconnect event may lag behind the flush that the disconnect causes. */
const DISCONNECT_EVENT_TIMEOUT_MS = 2000;

const NO_DATA = new Uint8Array(0);

type State =
  | 'idle'
  | 'resolving'
  | 'connecting'
  | 'accepting'
  | 'connected'
  | 'disconnecting'
  | 'draining'
  | 'ended';

export class CmConnection implements ManagedConnection {
  private state: State = 'idle';
  private id: CmId | undefined;
  private depths: ReadDepths;
  private deadline: Alarm | undefined;
  /** The local device and address, for error messages. */
  private source = '';
  private privateData: Uint8Array = NO_DATA;
  private parameters: DialParameters = {};
  /** Resolves the address again on a new id, for when the ephemeral port turns out to be taken. */
  private restart: (() => void) | undefined;
  private portTries = 0;
  /**
   * Whether an iWARP connection request is outstanding. The kernel cannot cancel one, and blocks
   * `ibv_destroy_qp` until the reply.
   */
  private awaitsReply = false;

  constructor(
    private readonly context: Context,
    private readonly queuePair: NativeQueuePair,
    private readonly options: QueuePairOptions,
    private readonly owner: ConnectionOwner,
  ) {
    this.depths = { readsIn: options.maxReadsIn, readsOut: options.maxReadsOut };
  }

  connect(
    remote: SocketAddress,
    privateData: Uint8Array,
    parameters: DialParameters,
    route: Resolver | undefined,
  ): void {
    const resolver = route && downcast(route, VerbsResolver);
    if (this.state !== 'idle') return;
    const { addresses, attributes } = this.context.profile;
    const { localAddress, localPort = 0 } = (this.parameters = {
      ...parameters,
      ...resolver?.dialParameters(),
    });
    const sources =
      resolver && localAddress !== undefined
        ? [localAddress]
        : sourcesFor(this.context.profile, remote.address);
    const { source, destination } = chooseRoute(sources, remote.address, localAddress);
    if (source === undefined) {
      const detail = whyNoSource(attributes.name, addresses, localAddress);
      this.end({ reason: 'unreachable', detail });
      return;
    }
    this.state = 'resolving';
    this.source = `${attributes.name} (${source})`;
    this.privateData = Uint8Array.from(privateData);
    this.restart = () => {
      this.id?.destroy();
      this.adopt(createId(this.context, 'tcp')).resolveAddress(
        { address: source, port: localPort },
        { address: destination, port: remote.port },
        RESOLVE_TIMEOUT_MS,
      );
    };
    this.step(resolver ? () => this.sendRequest(this.adopt(resolver.takeId())) : this.restart);
  }

  get isUnanswered(): boolean {
    return this.state === 'resolving';
  }

  accept(
    incoming: IncomingConnection,
    privateData: Uint8Array,
    parameters: ConnectionParameters,
  ): void {
    const request = downcast(incoming, VerbsIncomingConnection);
    if (this.state !== 'idle') {
      request.reject(NO_DATA);
      return;
    }
    this.state = 'accepting';
    this.privateData = privateData;
    this.parameters = parameters;
    const { maxReadsIn: readsIn, maxReadsOut: readsOut } = request.readDepths;
    const id = this.adopt(request.id);
    this.step(() => {
      this.openQueuePair(id, { readsIn, readsOut });
      id.accept(this.connParam());
      this.recoverEarlyInput(id);
    });
  }

  disconnect(): void {
    if (this.state !== 'connected') return;
    // The queue pair stays up meanwhile, so that what the peer has already sent still succeeds.
    this.state = 'disconnecting';
    if (this.id?.disconnect()) this.endAfter(DISCONNECT_TIMEOUT_MS, WE_DISCONNECTED);
    else this.end(WE_DISCONNECTED);
  }

  onFirstMessage(): void {
    if (this.state === 'accepting') this.id?.notifyEstablished();
  }

  /**
   * The queue pair has failed with no cause reported. An orderly iWARP disconnect also begins with
   * a flush, so there the disconnect event is awaited before the connection counts as broken.
   */
  failWithoutCause(end: ConnectionEnd): void {
    if (this.state === 'disconnecting' || this.state === 'ended') return;
    if (this.context.profile.iwarp) this.endAfter(DISCONNECT_EVENT_TIMEOUT_MS, end);
    else this.end(end);
  }

  end(end: ConnectionEnd): void {
    if (this.state === 'ended') return;
    // The first message's failed completion can arrive before RDMA_CM_EVENT_ESTABLISHED.
    const early = this.state === 'accepting' && end.reason === 'broken';
    if (early) this.establish(NO_DATA);
    this.abort();
    this.owner.ended(end);
  }

  abort(): void {
    if (this.state === 'ended') return;
    const { state } = this;
    if (state === 'connected' || state === 'accepting' || state === 'draining')
      this.id?.disconnect();
    this.state = 'ended';
    this.deadline?.cancel();
    this.queuePair.stop();
  }

  release(destroyQueuePair: () => void): void {
    const { id } = this;
    if (id === undefined || !this.awaitsReply) {
      destroyQueuePair();
      id?.destroy();
      return;
    }
    const gone = this.context.reaper.linger();
    id.onEvent = ({ type }) => {
      if (type === CmEventType.RDMA_CM_EVENT_ADDR_CHANGE) return;
      destroyQueuePair();
      id.destroy();
      gone();
    };
  }

  get lingers(): boolean {
    return this.awaitsReply;
  }

  private adopt(id: CmId): CmId {
    this.id = id;
    id.onEvent = (event) => this.step(() => this.handle(event));
    return id;
  }

  private step(action: () => void): void {
    try {
      action();
    } catch (cause) {
      if (this.state === 'accepting') {
        this.end({ reason: 'accept-error', detail: (cause as Error).message, cause });
      } else this.end(connectErrorOf(cause, this.source));
    }
  }

  private handle(event: CmEvent): void {
    // The `Sentinel` gets this event on its own id, and reports it once for the whole device.
    if (event.type === CmEventType.RDMA_CM_EVENT_ADDR_CHANGE) return;
    this.awaitsReply = false;
    if (event.type === CmEventType.RDMA_CM_EVENT_DEVICE_REMOVAL) {
      this.end({ reason: 'broken', detail: 'the device was removed' });
      return;
    }
    switch (this.state) {
      case 'resolving':
      case 'connecting': {
        this.handleAsRequester(event);
        return;
      }
      case 'accepting': {
        this.handleAsAcceptor(event);
        return;
      }
      case 'connected':
      case 'disconnecting': {
        this.handleWhenConnected(event);
        return;
      }
      default:
    }
  }

  private handleAsRequester(event: CmEvent): void {
    const { id, privateData } = event;
    switch (event.type) {
      case CmEventType.RDMA_CM_EVENT_ADDR_RESOLVED: {
        id.resolveRoute(RESOLVE_TIMEOUT_MS, this.parameters.typeOfService);
        return;
      }
      case CmEventType.RDMA_CM_EVENT_ROUTE_RESOLVED: {
        this.sendRequest(id);
        return;
      }
      case CmEventType.RDMA_CM_EVENT_CONNECT_RESPONSE: {
        this.openQueuePair(id, event);
        id.establish();
        this.establish(privateData);
        return;
      }
      case CmEventType.RDMA_CM_EVENT_ESTABLISHED: {
        // A requester gets this event only on iWARP, where the kernel moves the queue pair to RTS.
        // Drivers differ on the read depths in the event, so the queue pair is queried instead,
        // unless the query is wrong: see `swapsReadDepths`.
        const { swapsReadDepths } = this.context.profile;
        const agreed = swapsReadDepths ? event.readsIn : this.queuePair.readsOut || Infinity;
        this.depths = { ...this.depths, readsOut: Math.min(this.depths.readsOut, agreed) };
        this.establish(privateData);
        return;
      }
      default: {
        const failure = connectFailureOf(event, this.source);
        if (failure !== undefined) this.end(failure);
      }
    }
  }

  private sendRequest(id: CmId): void {
    try {
      id.connect(this.connParam());
    } catch (error) {
      const anyPort = !this.parameters.localPort;
      if (!anyPort || !isPortInUse(error) || ++this.portTries === FREE_PORT_TRIES) throw error;
      return this.restart?.();
    }
    this.state = 'connecting';
    this.awaitsReply = this.context.profile.iwarp;
  }

  private handleAsAcceptor(event: CmEvent): void {
    if (event.type === CmEventType.RDMA_CM_EVENT_ESTABLISHED) {
      this.establish(NO_DATA);
      return;
    }
    if (event.type === CmEventType.RDMA_CM_EVENT_DISCONNECTED) {
      // The peer disconnects only from an established connection, and may have sent messages first.
      this.establish(NO_DATA);
      this.handleWhenConnected(event);
      return;
    }
    const failure = connectFailureOf(event, this.source);
    if (failure === undefined) return;
    const detail = 'the requester gave up, or did not finish the handshake';
    this.end({ reason: 'accept-error', detail, cause: failure.cause });
  }

  private handleWhenConnected({ type }: CmEvent): void {
    // An acceptor that closes before our RTU reaches it sends a reject, not a disconnect.
    const { RDMA_CM_EVENT_DISCONNECTED, RDMA_CM_EVENT_REJECTED } = CmEventType;
    if (type !== RDMA_CM_EVENT_DISCONNECTED && type !== RDMA_CM_EVENT_REJECTED) return;
    if (this.state === 'disconnecting') {
      this.end(WE_DISCONNECTED);
      return;
    }
    if (this.context.profile.iwarp) {
      // A peer also disconnects after an error. If our side saw that error, it ends the connection.
      this.owner.pollDevice();
      this.end(PEER_DISCONNECTED);
      return;
    }
    this.state = 'draining';
    const drain = new RequestDrain(this, this.queuePair, this.owner, this.context.alarms);
    this.deadline = drain;
    drain.poll();
  }

  private openQueuePair(id: CmId, allowed: ReadDepths): void {
    this.depths = {
      readsIn: Math.min(this.depths.readsIn, allowed.readsIn),
      readsOut: Math.min(this.depths.readsOut, allowed.readsOut),
    };
    this.queuePair.open(id, this.depths, this.parameters);
  }

  /**
   * The response to an empty read makes the device read its socket. MPA forbids an acceptor to send
   * first, so the read is posted only if the peer's input is known to be waiting.
   */
  private recoverEarlyInput(id: CmId): void {
    if (!this.context.profile.missesEarlyInput || this.depths.readsOut === 0) return;
    if (unreadBytes(id.local, id.remote) > 0) this.owner.postEmptyRead();
  }

  private connParam(): ConnParam {
    return {
      ...this.depths,
      privateData: this.privateData,
      qpNumber: this.queuePair.number,
      usesSharedQueue: this.options.sharedQueue !== undefined,
      retryCount: this.parameters.retryCount ?? MAX_RETRY_COUNT,
      rnrRetryCount: this.parameters.rnrRetryCount ?? INFINITE_RNR_RETRY,
    };
  }

  private establish(privateData: Uint8Array): void {
    const { local, remote } = this.id as CmId;
    const own = { local, remote, privateData, maxReadsOut: this.depths.readsOut };
    this.state = 'connected';
    this.owner.established(connectionInfoOf(this.context.profile, own));
  }

  private endAfter(milliseconds: number, end: ConnectionEnd): void {
    this.deadline ??= this.context.alarms.after(milliseconds, () => {
      // Our thread may have stalled, with the awaited event already in the channel.
      this.context.cm.read();
      this.end(end);
    });
  }
}
