/** The public socket. It checks arguments, and leaves the work to its `Sender` and `Receiver`. */
import { inspect, type InspectOptions } from 'node:util';
import type { Observable } from 'rxjs';
import {
  type AdapterOptions,
  DatError,
  type InterfaceAdapter,
  type SocketAddress,
  type WaitOptions,
} from '../../dat/index.js';
import { EventQueue } from '../../runtime/event-queue.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import {
  checkWait,
  checkWaitOnly,
  handled,
  rejection,
  WAIT_OPTIONS,
} from '../../runtime/pending.js';
import { checkPlatform } from '../../runtime/platform.js';
import {
  checkBoolean,
  checkInteger,
  checkOptions,
  invalidParameter,
  readOptions,
} from '../../support/arguments.js';
import { printState } from '../../support/print-state.js';
import { ADAPTER_OPTIONS } from '../common/adapter-choice.js';
import type { FullAddress, RdsAddress } from './address.js';
import { checkBytes, checkCookie, checkMessage, readDestination } from './arguments.js';
import { counters, reportUnhandled } from './counters.js';
import type { Flow, BlockReason } from './flow.js';
import type { Host } from './host.js';
import { closeIfUnused, whenClosed, withHost } from './hosts.js';
import { type Action, Operation, type OperationStatus } from './operation.js';
import { Receiver, type Message } from './receiver.js';
import { Region, type RegisterOptions } from './region.js';
import { Sender, type CheckedSendOptions } from './sender.js';
import { DISCARD_PORT } from './wire.js';

export interface SocketOptions {
  /**
   * An adapter's name, or an open adapter, which stays yours to close. By default `UDAPL_ADAPTER`,
   * else the RDMA device that owns the address, else `soft`.
   */
  readonly adapter?: string | InterfaceAdapter;
  /**
   * Options for `openAdapter`; not allowed if `adapter` is an open adapter. Only those of the first
   * socket bound to an address are used.
   */
  readonly adapterOptions?: Omit<AdapterOptions, 'address'>;
  /**
   * The rdma_cm port on which the local address listens, and on which peers are assumed to listen.
   * By default it is Linux's: 18634, or 16385 for IPv6. With 0 a free port is picked, and peers are
   * assumed to listen on the default.
   */
  readonly servicePort?: number;
  /**
   * Like `SO_SNDBUF`, but for each destination: the unacknowledged bytes at which sends to it wait;
   * 1 MiB by default.
   */
  readonly sendBufferSize?: number;
  /**
   * The most bytes in sends that wait for send buffer space or for congestion to clear, over all
   * destinations. Each send counts as its length plus 1 KiB. Past the limit, sends to the
   * destination that is furthest behind fail with `DAT_INSUFFICIENT_RESOURCES`. By default there is
   * no limit; a server should set one.
   */
  readonly maxBufferedAmount?: number;
  /** Like `SO_RCVBUF`: unread bytes above which the port is congested; 4 MiB by default. */
  readonly receiveBufferSize?: number;
  /**
   * The IP type of service, from 0 to 255, like `SIOCRDSSETTOS`. Each value has its own
   * connections.
   */
  readonly typeOfService?: number;
}

export interface BindOptions {
  /** One address of this host. By default, that of the default adapter. */
  readonly address?: string;
  /** The RDS port, from 2 to 65535. With 0, the default, a free one is picked. */
  readonly port?: number;
}

export interface SendOptions extends WaitOptions {
  /** A `Region.cookie` (rkey and address) to pass to the receiver: `RDS_CMSG_RDMA_DEST`. */
  readonly cookie?: bigint;
}

export interface OperationOptions extends WaitOptions {
  /** The `Region.cookie` (rkey and address) of the peer's region. */
  readonly cookie: bigint;
  /** Where in that region to start; 0 by default. */
  readonly offset?: number;
  /**
   * A message for the peer's socket, sent right after the RDMA operation. Without one, that socket
   * receives nothing.
   */
  readonly message?: ArrayBufferView | string;
  /** `RDS_RDMA_FENCE`. With `false`, the message may arrive before a read or an atomic is done. */
  readonly fence?: boolean;
  /**
   * If this is not `undefined`, the operation's status is also reported on `notifications$` with
   * this token, as with `RDS_RDMA_NOTIFY_ME`.
   */
  readonly token?: unknown;
}

export type Notification =
  /** A destination for which `trySend` returned `false` takes messages again. */
  | ({ readonly type: 'uncongested' | 'drained' } & FullAddress)
  | { readonly type: 'operation'; readonly token: unknown; readonly status: OperationStatus };

const MIB = 1 << 20;
const MAX_NOTIFICATIONS = 65536;
const SOCKET_OPTIONS = [
  ...ADAPTER_OPTIONS,
  'servicePort',
  'sendBufferSize',
  'maxBufferedAmount',
  'receiveBufferSize',
  'typeOfService',
] as const;
const SEND_OPTIONS = ['cookie', ...WAIT_OPTIONS] as const;
const TRY_SEND_OPTIONS = ['cookie'] as const;
const OPERATION_OPTIONS = ['offset', 'message', 'fence', 'token', ...SEND_OPTIONS] as const;

/** This thread's bound sockets. */
export const sockets = new Set<Socket>();

/** Subscribers and iterators never keep the process alive themselves: their bound socket does. */
const readersRef = new LoopRef();
readersRef.unref();

/**
 * An `AF_RDS` socket, which sends reliable datagrams to any number of others. While it is bound, it
 * keeps the process alive.
 */
export class Socket implements Disposable, AsyncDisposable, AsyncIterable<Message> {
  /**
   * Emits each received message to every subscriber, and completes when the socket closes. Messages
   * queue while there is no subscriber.
   */
  readonly messages$: Observable<Message>;
  /**
   * Emits when a blocked destination accepts messages again (like `RDS_CMSG_CONG_UPDATE`), and when
   * an RDMA operation that has a `token` ends (`RDS_CMSG_RDMA_STATUS`).
   */
  readonly notifications$: Observable<Notification>;
  /** @internal */
  readonly receiver: Receiver;
  /** @internal */
  readonly typeOfService: number;
  /** @internal */
  sender: Sender | undefined = undefined;
  private host: Host | undefined = undefined;
  private state: 'unbound' | 'binding' | 'bound' | 'closed' = 'unbound';
  private readonly notifications = new EventQueue<Notification>(readersRef);
  /** Keeps the process alive while the socket is bound. */
  private readonly loopRef = new LoopRef();
  private readonly options: SocketOptions;
  private readonly sendBufferSize: number;
  private readonly maxBufferedAmount: number;

  /** @internal */
  constructor(given: SocketOptions) {
    const options = readOptions('createSocket', given, SOCKET_OPTIONS);
    const {
      sendBufferSize = MIB,
      maxBufferedAmount = Infinity,
      receiveBufferSize = 4 * MIB,
      typeOfService = 0,
      servicePort = 0,
    } = options;
    checkInteger('servicePort', servicePort, 0, 65535);
    this.options = { ...options, adapterOptions: copyAdapterOptions(options.adapterOptions) };
    this.typeOfService = checkInteger('typeOfService', typeOfService, 0, 255);
    this.sendBufferSize = checkInteger('sendBufferSize', sendBufferSize, 1, 2 ** 40);
    this.maxBufferedAmount =
      maxBufferedAmount === Infinity
        ? Infinity
        : checkInteger('maxBufferedAmount', maxBufferedAmount, 0, Number.MAX_SAFE_INTEGER);
    checkInteger('receiveBufferSize', receiveBufferSize, 1, 2 ** 40);
    this.receiver = new Receiver(receiveBufferSize, readersRef, (error) => this.abort(error));
    this.messages$ = this.receiver.messages.observable;
    this.notifications$ = this.notifications.observable;
  }

  get isOpen(): boolean {
    return this.state !== 'closed';
  }

  /** Like `bind(2)`. Resolves with the bound address. After a failure it can be called again. */
  bind(options: BindOptions = {}): Promise<FullAddress> {
    const bound = this.bindPort(options).catch((error: unknown) => {
      // A rejection that a close caused must not end the process as an unhandled one.
      if (!this.isOpen) void handled(bound);
      throw error;
    });
    return bound;
  }

  private async bindPort(given: BindOptions): Promise<FullAddress> {
    const options = readOptions('bind', given, ['address', 'port']);
    const wanted = checkInteger('port', options.port ?? 0, 0, 65535);
    if (wanted === DISCARD_PORT)
      throw invalidParameter('port', 'other than 1, which RDS reserves', wanted);
    if (this.state !== 'unbound') throw this.wrongState('The socket is bound already');
    this.state = 'binding';
    try {
      await withHost(options.address, this.options, (host) => this.attach(host, wanted));
    } finally {
      if (this.state === 'binding') this.state = 'unbound';
    }
    if (!this.isOpen) throw closedDuringBind();
    return this.address();
  }

  private attach(host: Host, wanted: number): void {
    if (!this.isOpen) throw closedDuringBind();
    const port = host.freePort(wanted);
    this.receiver.attach(host, port);
    this.host = host;
    this.sender = new Sender(
      host,
      port,
      this.sendBufferSize,
      this.typeOfService,
      (flow, blockReason) => this.unblocked(flow, blockReason),
      this.maxBufferedAmount,
    );
    this.state = 'bound';
    this.loopRef.hold();
    sockets.add(this);
  }

  /** Like `getsockname(2)`: the bound address, in the form that peers can send to. */
  address(): FullAddress {
    const { port } = this.bound;
    const { address, servicePort } = this.host as Host;
    return { address, port, servicePort };
  }

  /** The bound address and RDS port; `undefined` before the bind and after the close. */
  get local(): SocketAddress | undefined {
    if (this.sender === undefined) return undefined;
    const { address, port } = this.address();
    return { address, port };
  }

  /** Undoes `unref()`. */
  ref(): this {
    this.loopRef.ref();
    return this;
  }

  /**
   * Lets the process end although the socket is bound, has subscribers or is being iterated. Pending
   * promises still keep it alive, but unacknowledged messages do not: `await flush()`.
   */
  unref(): this {
    this.loopRef.unref();
    return this;
  }

  /**
   * Like `sendmsg(2)`. Sends up to 1 MiB; a string goes as UTF-8. It waits while the destination is
   * congested or its send buffer is full, and resolves once the bytes are copied. A message to port
   * 0 is a ping, which the peer answers with an empty message.
   */
  send(data: ArrayBufferView | string, to: RdsAddress, options?: SendOptions): Promise<void> {
    try {
      const destination = readDestination(to);
      const checked =
        options === undefined ? undefined : readSendOptions('send', options, SEND_OPTIONS);
      const sender = this.bound;
      const bytes = checkMessage(data);
      return sender.send(sender.flowTo(destination), bytes, typeof data === 'string', checked);
    } catch (error) {
      return rejection(error);
    }
  }

  /**
   * `send` with `MSG_DONTWAIT`: returns `false` instead of waiting. `notifications$` reports when
   * to try again.
   */
  trySend(
    data: ArrayBufferView | string,
    to: RdsAddress,
    options?: Pick<SendOptions, 'cookie'>,
  ): boolean {
    const destination = readDestination(to);
    const checked =
      options === undefined ? undefined : readSendOptions('trySend', options, TRY_SEND_OPTIONS);
    const sender = this.bound;
    const bytes = checkMessage(data);
    return sender.trySend(sender.flowTo(destination), bytes, checked?.cookie);
  }

  /** Like `recvmsg(2)`: takes the next message. It is refused while `messages$` has a subscriber. */
  receive(options?: WaitOptions): Promise<Message> {
    try {
      const wait = options === undefined ? undefined : checkWaitOnly('receive', options);
      if (this.sender === undefined) throw this.notBound();
      return this.receiver.messages.pull('The receive', wait, reportUnhandled);
    } catch (error) {
      return rejection(error);
    }
  }

  /**
   * Iterates over received messages until the socket closes. Leaving the loop leaves the socket
   * open, and loses no message.
   */
  [Symbol.asyncIterator](): AsyncIterator<Message, undefined> {
    const next = (): Promise<IteratorResult<Message, undefined>> => {
      try {
        if (this.sender === undefined && this.isOpen) throw this.notBound();
        return this.receiver.messages.nextResult();
      } catch (error) {
        return rejection(error);
      }
    };
    return { next };
  }

  /** Resolves once all that was sent before the call has been acknowledged, or cancelled. */
  flush(options: WaitOptions = {}): Promise<void> {
    try {
      const wait = checkWaitOnly('flush', options);
      return this.bound.flush(wait);
    } catch (error) {
      return rejection(error);
    }
  }

  /**
   * Like `RDS_CANCEL_SENT_TO`: drops this socket's unacknowledged messages to one destination, and
   * returns their number. Some may have arrived. Sends that are still waiting fail with
   * `DAT_ABORT`.
   */
  cancel(to: RdsAddress): number {
    const destination = readDestination(to);
    return this.bound.cancel(destination);
  }

  /**
   * Like `RDS_GET_MR`: opens memory to peers, without a copy. Its buffer cannot be transferred from
   * then on.
   */
  register(memory: ArrayBufferView | ArrayBufferLike, options: RegisterOptions = {}): Region {
    const copy = readOptions('register', options, ['access', 'useOnce']);
    const { port } = this.bound;
    return new Region(this.host as Host, port, memory, copy);
  }

  /** An RDMA read, like `RDS_CMSG_RDMA_ARGS`: fills `sink` from a peer's region. */
  read(sink: ArrayBufferView, from: RdsAddress, options: OperationOptions): Promise<void> {
    return this.operate('read', () => transfer('read', sink), from, options);
  }

  /** An RDMA write, like `RDS_CMSG_RDMA_ARGS`. It resolves once `source` is in the peer's region. */
  write(source: ArrayBufferView, to: RdsAddress, options: OperationOptions): Promise<void> {
    return this.operate('write', () => transfer('write', source), to, options);
  }

  /**
   * Like `RDS_CMSG_ATOMIC_FADD`: adds to 8 aligned bytes of a peer's region, and resolves with
   * their old value.
   */
  fetchAdd(add: bigint | number, at: RdsAddress, options: OperationOptions): Promise<bigint> {
    return this.operate('fetch-add', () => ({ kind: 'fetch-add', add }), at, options);
  }

  /**
   * Like `RDS_CMSG_ATOMIC_CSWP`: stores `swap` in 8 aligned bytes if they equal `compare`, and
   * resolves with their old value.
   */
  compareSwap(
    compare: bigint | number,
    swap: bigint | number,
    at: RdsAddress,
    options: OperationOptions,
  ): Promise<bigint> {
    return this.operate(
      'compare-swap',
      () => ({ kind: 'compare-swap', compare, swap }),
      at,
      options,
    );
  }

  private operate<T>(
    kind: Action['kind'],
    makeAction: () => Action,
    to: RdsAddress,
    options: OperationOptions,
  ): Promise<T> {
    try {
      const destination = readDestination(to);
      // `readOptions` is not used here, because it would copy a `token` that is an array.
      checkOptions(kind, options, OPERATION_OPTIONS);
      const { cookie, offset = 0, fence = true, message, token, timeout, signal } = options;
      const wait = { timeout, signal };
      checkWait('The operation', wait);
      const sender = this.bound;
      const operation = new Operation(
        makeAction(),
        checkCookie(cookie),
        checkInteger('offset', offset, 0, Number.MAX_SAFE_INTEGER),
        checkBoolean('fence', fence),
        (status) => token !== undefined && this.notify({ type: 'operation', token, status }),
      );
      const data = message === undefined ? undefined : checkMessage(message);
      const flow = sender.flowTo(destination);
      return sender.sendOperation(
        flow,
        operation,
        data,
        typeof message === 'string',
        wait,
      ) as Promise<T>;
    } catch (error) {
      return rejection(error);
    }
  }

  /** Frees the port, and discards what is unread or unacknowledged: `await flush()` first. */
  close(): void {
    if (this.isOpen) this.abort(new DatError('DAT_ABORT', 'The socket was closed'));
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /**
   * Like `close`. If this is the last socket of its address, on an adapter that you opened, it also
   * waits up to two seconds until the links have closed and RDS has no object left on that adapter.
   */
  async [Symbol.asyncDispose](): Promise<void> {
    this.close();
    if (this.host?.hasBorrowedAdapter) await whenClosed(this.host);
  }

  /** @internal */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const { local, isOpen } = this;
    return printState(this, { local, isOpen }, options);
  }

  private abort(error: DatError): void {
    const { sender, host } = this;
    this.state = 'closed';
    this.sender = undefined;
    for (const queue of [this.receiver.messages, this.notifications]) {
      queue.clear();
      queue.end(error);
    }
    if (sender === undefined || host === undefined) return;
    sockets.delete(this);
    sender.close(error);
    for (const region of host.regions.values()) if (region.port === sender.port) region.close();
    this.receiver.detach();
    closeIfUnused(host);
    this.loopRef.release();
  }

  /** The socket's `Sender`. Throws if the socket is not bound. */
  private get bound(): Sender {
    if (this.sender === undefined) throw this.notBound();
    return this.sender;
  }

  private notBound(): DatError {
    return this.wrongState('The socket is not bound; await bind() first');
  }

  private wrongState(message: string): DatError {
    if (this.isOpen) return new DatError('DAT_INVALID_STATE', message);
    return new DatError('DAT_INVALID_HANDLE', 'The socket is closed; make a new one');
  }

  private unblocked({ sendQueue, port }: Flow, blockReason: BlockReason): void {
    const { address, servicePort } = sendQueue.peer;
    const type = blockReason === 'congested' ? 'uncongested' : 'drained';
    this.notify({ type, address, port, servicePort });
  }

  private notify(notification: Notification): void {
    if (!this.isOpen) return;
    if (this.notifications.length < MAX_NOTIFICATIONS) this.notifications.push(notification);
    else counters.lostNotifications++;
  }
}

/** Like `socket(AF_RDS, SOCK_SEQPACKET, 0)`. The socket must then be bound. */
export function createSocket(options: SocketOptions = {}): Socket {
  checkPlatform();
  return new Socket(options);
}

const closedDuringBind = (): DatError =>
  new DatError('DAT_ABORT', 'The socket was closed during the bind');

function transfer(kind: 'read' | 'write', memory: unknown): Action {
  const local = checkBytes(`The local memory of a ${kind}`, memory);
  if (local.length === 0) throw invalidParameter(`The length of a ${kind}`, 'above 0', 0);
  return { kind, local };
}

/** Reads each option once, as `readOptions` does but faster. */
function readSendOptions(
  call: string,
  options: SendOptions,
  known: readonly (keyof SendOptions)[],
): CheckedSendOptions {
  checkOptions(call, options, known);
  const { cookie, timeout, signal } = options;
  const checked = { cookie, timeout, signal };
  checkWait('The send', checked);
  if (cookie !== undefined) checkCookie(cookie);
  return checked;
}

/** Copies the options, since no getter may run when a bind or a returning device reads them later. */
function copyAdapterOptions(given: SocketOptions['adapterOptions']): typeof given {
  if (typeof given !== 'object' || given === null) return given;
  return readOptions('openAdapter', given, Object.keys(given) as (keyof typeof given)[]);
}
