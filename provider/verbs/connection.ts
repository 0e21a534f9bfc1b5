/** The life of one queue pair's connection, from the first rdma_cm step to its end. */
import { CmEventType } from '../../ffi/rdma/rdmacm.js';
import type { Alarm } from '../../runtime/alarms.js';
import type { ConnectionEnd } from '../../support/connection-end.js';
import type { ConnectionParameters, DialParameters } from '../../support/connection-options.js';
import type { SocketAddress } from '../attributes.js';
import type { ConnectionInfo, QueuePairOptions } from '../contract.js';
import { chooseRoute, whyNoSource } from './addresses.js';
import { createId, FREE_PORT_TRIES, isPortInUse } from './binding.js';
import {
  type CmEvent,
  type CmId,
  type ConnParam,
  type ReadDepths,
  RESOLVE_TIMEOUT_MS,
} from './cm.js';
import type { Context } from './context.js';
import { connectErrorOf, connectFailureOf } from './failures.js';
import type { VerbsIncomingConnection } from './listener.js';
import type { NativeQueuePair } from './native-queue-pair.js';
import type { VerbsResolver } from './resolver.js';

/** How long a peer has to confirm a disconnect. Its program must do that, and may be busy or gone. */
const DISCONNECT_TIMEOUT_MS = 2000;
/** How long the news of an iWARP disconnect may trail behind the flush that it causes. */
const DISCONNECT_EVENT_TIMEOUT_MS = 2000;
const MAX_RETRY_COUNT = 7;
const INFINITE_RNR_RETRY = 7;

const NO_DATA = new Uint8Array(0);
const WE_DISCONNECTED: ConnectionEnd = { reason: 'disconnected', detail: 'this side disconnected' };
const PEER_DISCONNECTED: ConnectionEnd = {
  reason: 'disconnected',
  detail: 'the peer disconnected',
};
export const SILENT_FAILURE =
  'the device failed it, after a bad request from the peer or a link fault';

type State =
  'idle' | 'resolving' | 'connecting' | 'accepting' | 'connected' | 'disconnecting' | 'ended';

export interface ConnectionOwner {
  /** Reports the completions and faults that the device has already seen. */
  pollDevice(): void;
  established(connection: ConnectionInfo): void;
  ended(end: ConnectionEnd): void;
}

export class Connection {
  private state: State = 'idle';
  private id: CmId | undefined;
  private depths: ReadDepths;
  private deadline: Alarm | undefined;
  /** Names our end in messages. */
  private source = '';
  private privateData: Uint8Array = NO_DATA;
  private parameters: DialParameters = {};
  private restart: (() => void) | undefined;
  private portTries = 0;
  /** Whether an iWARP request is on its way, which the kernel does not let anyone cancel. */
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
    resolver: VerbsResolver | undefined,
  ): void {
    if (this.state !== 'idle') return;
    const { addresses, attributes } = this.context.profile;
    const { localAddress, localPort = 0 } = (this.parameters = {
      ...parameters,
      ...resolver?.dialParameters(),
    });
    const sources = resolver && localAddress !== undefined ? [localAddress] : addresses;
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

  get isResolving(): boolean {
    return this.state === 'resolving';
  }

  accept(
    request: VerbsIncomingConnection,
    privateData: Uint8Array,
    parameters: ConnectionParameters,
  ): void {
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
    });
  }

  disconnect(): void {
    if (this.state !== 'connected') return;
    // The queue pair stays up meanwhile, so that what the peer has already sent still succeeds.
    this.state = 'disconnecting';
    if (this.id?.disconnect()) this.endAfter(DISCONNECT_TIMEOUT_MS, WE_DISCONNECTED);
    else this.end(WE_DISCONNECTED);
  }

  /** A message has come before the end of the handshake. */
  onFirstMessage(): void {
    if (this.state === 'accepting') this.id?.notifyEstablished();
  }

  /** The queue pair has stopped without saying why. On iWARP a plain disconnect begins like this. */
  failWithoutCause(end: ConnectionEnd): void {
    if (this.state === 'disconnecting' || this.state === 'ended') return;
    if (this.context.profile.iwarp) this.endAfter(DISCONNECT_EVENT_TIMEOUT_MS, end);
    else this.end(end);
  }

  end(end: ConnectionEnd): void {
    if (this.state === 'ended') return;
    // A failure of the very first message can overtake the news that the connection is up.
    const early = this.state === 'accepting' && end.reason === 'broken';
    if (early) this.establish(NO_DATA);
    this.abort();
    this.owner.ended(end);
  }

  /** Stops the queue pair and tells the peer, but reports nothing. */
  abort(): void {
    if (this.state === 'ended') return;
    if (this.state === 'connected' || this.state === 'accepting') this.id?.disconnect();
    this.state = 'ended';
    this.deadline?.cancel();
    this.queuePair.stop();
  }

  /** After `abort`: calls `destroyQueuePair` as soon as that would not block, then frees the id. */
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
    // The device hears of these two through an id of its own.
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
        // An iWARP device readies the queue pair itself, and drivers differ on the event's depths.
        const readsOut = Math.min(this.depths.readsOut, this.queuePair.readsOut || Infinity);
        this.depths = { ...this.depths, readsOut };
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
      // Only a peer that saw the connection up disconnects, and its messages may have arrived.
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
    // An acceptor that closes before it has heard the end of the handshake rejects instead.
    const { RDMA_CM_EVENT_DISCONNECTED, RDMA_CM_EVENT_REJECTED } = CmEventType;
    if (type !== RDMA_CM_EVENT_DISCONNECTED && type !== RDMA_CM_EVENT_REJECTED) return;
    if (this.state === 'disconnecting') {
      this.end(WE_DISCONNECTED);
      return;
    }
    // A peer also disconnects after a fault, and then the fault is the better reason.
    this.owner.pollDevice();
    const failed = !this.context.profile.iwarp && this.queuePair.failed;
    this.end(failed ? { reason: 'broken', detail: SILENT_FAILURE } : PEER_DISCONNECTED);
  }

  private openQueuePair(id: CmId, allowed: ReadDepths): void {
    this.depths = {
      readsIn: Math.min(this.depths.readsIn, allowed.readsIn),
      readsOut: Math.min(this.depths.readsOut, allowed.readsOut),
    };
    this.queuePair.open(id, this.depths, this.parameters);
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
    const { transport, attributes } = this.context.profile;
    const { placesOnCompletion, sendWaitsForReceive, immediateData, atomics } = attributes;
    this.state = 'connected';
    this.owner.established({
      local,
      remote,
      link: transport,
      privateData,
      placesOnCompletion,
      sendWaitsForReceive,
      immediateData,
      atomics,
      maxReadsOut: this.depths.readsOut,
    });
  }

  private endAfter(milliseconds: number, end: ConnectionEnd): void {
    this.deadline ??= this.context.alarms.after(milliseconds, () => {
      // The thread may have been busy for so long that the answer is waiting.
      this.context.cm.read();
      this.end(end);
    });
  }
}
