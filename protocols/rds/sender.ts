/** A socket's sending side, over all its connections. */
import { DatError, type WaitOptions } from '../../dat/index.js';
import { markPeerError } from '../../runtime/peer-errors.js';
import { Pending } from '../../runtime/pending.js';
import { checkInteger, NO_BYTES } from '../../support/arguments.js';
import type { RdsAddress } from './address.js';
import { counters } from './counters.js';
import { type Flow, type FlowOwner, type BlockReason, OutgoingMessage } from './flow.js';
import { PendingFlushes } from './flushes.js';
import type { Operation } from './operation.js';
import type { SendQueue } from './send-queue.js';
import { WaitingBudget } from './waiting-budget.js';
import { DISCARD_PORT, FRAGMENT_SIZE } from './wire.js';

/** What a sender needs of its host. The first two methods check the address and the service port. */
export interface ConnectionTable {
  /** Makes the connection if there is none. */
  sendQueueFor(address: unknown, servicePort: unknown, typeOfService: number): SendQueue;
  existingSendQueue(
    address: unknown,
    servicePort: unknown,
    typeOfService: number,
  ): SendQueue | undefined;
  sendQueues(): SendQueue[];
}

export interface CheckedSendOptions extends WaitOptions {
  readonly cookie?: bigint;
}

const DONE = Promise.resolve();

export class Sender implements FlowOwner {
  buffered = 0;
  lastFlow: Flow | undefined = undefined;
  /** Messages that are waiting, queued or unacknowledged. */
  outstanding = 0;
  private lastAddress = '';
  private lastServicePort: number | undefined = undefined;
  /** The `index` of the next message. */
  private issued = 0;
  private readonly flushes = new PendingFlushes();
  private readonly budget: WaitingBudget | undefined;

  constructor(
    private readonly connections: ConnectionTable,
    readonly port: number,
    readonly bufferSize: number,
    private readonly typeOfService: number,
    readonly unblocked: FlowOwner['unblocked'],
    maxBufferedAmount = Infinity,
  ) {
    this.budget = maxBufferedAmount === Infinity ? undefined : new WaitingBudget(maxBufferedAmount);
  }

  get isBounded(): boolean {
    return this.budget !== undefined;
  }

  /** The caller guarantees that `to` is a plain copy. */
  flowTo(to: RdsAddress): Flow {
    const { lastFlow } = this;
    const isSameDestination =
      lastFlow !== undefined &&
      lastFlow.port === to.port &&
      this.lastAddress === to.address &&
      this.lastServicePort === to.servicePort &&
      !lastFlow.sendQueue.isEvicted;
    return isSameDestination ? lastFlow : this.route(to);
  }

  private route({ address, port, servicePort }: RdsAddress): Flow {
    checkInteger('port', port, 0, 65535);
    const sendQueue = this.connections.sendQueueFor(address, servicePort, this.typeOfService);
    this.lastAddress = address;
    this.lastServicePort = servicePort;
    return this.use(sendQueue, port);
  }

  use(sendQueue: SendQueue, port: number): Flow {
    const previous = this.lastFlow;
    this.lastFlow = sendQueue.flow(this, port);
    previous?.sendQueue.prune(previous);
    return this.lastFlow;
  }

  /**
   * Admits a message, or queues it until the flow is unblocked. `isText` means that the caller
   * passed a string, and `data` is the result of `Buffer.from`.
   */
  send(
    flow: Flow,
    data: Uint8Array,
    isText: boolean,
    options: CheckedSendOptions | undefined,
  ): Promise<void> {
    const blockReason = flow.sendQueue.blockReason(flow);
    if (blockReason === undefined) {
      flow.sendQueue.send(this.issue(flow, data, options?.cookie));
      return DONE;
    }
    const message = this.issue(flow, this.bytesToHold(flow, data, isText), options?.cookie);
    const wait = (message.admission = Pending.watched());
    if (options !== undefined) this.limit(message, wait, options);
    this.wait(message, blockReason);
    return wait.promise;
  }

  private limit(message: OutgoingMessage, wait: Pending<void>, options: WaitOptions): void {
    wait.limit('The send', options, (error) => {
      wait.rejectExpired(error, () => message.flow.report(error));
      message.admission = undefined;
      message.flow.sendQueue.withdraw(message);
    });
  }

  trySend(flow: Flow, data: Uint8Array, cookie?: bigint): boolean {
    const { sendQueue } = flow;
    const blockReason = sendQueue.blockReason(flow);
    if (blockReason === undefined) sendQueue.send(this.issue(flow, data, cookie));
    else {
      flow.trySendBlockedBy = blockReason;
      this.block(flow, blockReason);
    }
    return blockReason === undefined;
  }

  /**
   * Queues an RDMA operation with the message that follows it. With no `data`, an empty message
   * goes to `DISCARD_PORT`, so that the peer still acknowledges.
   */
  sendOperation(
    flow: Flow,
    operation: Operation,
    data: Uint8Array | undefined,
    isText: boolean,
    options: WaitOptions,
  ): Promise<bigint | undefined> {
    const blockReason = flow.sendQueue.blockReason(flow);
    const bytes = data ?? NO_BYTES;
    const held = blockReason === undefined ? bytes : this.bytesToHold(flow, bytes, isText);
    const message = this.issue(flow, held, undefined);
    operation.onUnhandled = (error) => flow.report(error);
    message.operation = operation;
    message.rdmaKey = operation.remote.key;
    if (data === undefined) message.destinationPort = DISCARD_PORT;
    const { outcome } = operation;
    outcome.limit('The operation', options, (error) => {
      if (operation.expire(error)) flow.sendQueue.withdraw(message);
    });
    if (blockReason === undefined) flow.sendQueue.send(message);
    else this.wait(message, blockReason);
    return outcome.wanted();
  }

  private issue(flow: Flow, data: Uint8Array, cookie: bigint | undefined): OutgoingMessage {
    const message = new OutgoingMessage(flow, data, this.issued++);
    message.cookie = cookie;
    this.outstanding++;
    return message;
  }

  /**
   * Returns the bytes that a waiting send is to hold. Throws if `maxBufferedAmount` refuses the
   * send.
   */
  private bytesToHold(flow: Flow, data: Uint8Array, isText: boolean): Uint8Array {
    const { budget } = this;
    if (budget?.refuses(flow, data.length)) throw overBudget(flow, budget);
    // An encoded string may be in Node's Buffer pool, which other code can detach. A short view,
    // such as a received message, keeps its whole `ArrayBuffer` alive, which the budget does not
    // count.
    const mustCopy = isText || (budget !== undefined && data.length <= FRAGMENT_SIZE);
    return mustCopy && data.length < data.buffer.byteLength ? new Uint8Array(data) : data;
  }

  private wait(message: OutgoingMessage, blockReason: BlockReason): void {
    const { flow } = message;
    flow.waiting.push(message);
    this.budget?.add(message);
    this.block(flow, blockReason);
    if (this.budget !== undefined) this.dropExcess(this.budget, flow);
  }

  private dropExcess(budget: WaitingBudget, exempt: Flow): void {
    for (let message; (message = budget.excess(exempt)) !== undefined;) {
      const error = overBudget(message.flow, budget);
      message.admission?.reject(error);
      message.operation?.failAndReport(error, 'failed');
      message.flow.sendQueue.withdraw(message);
    }
  }

  admitted(message: OutgoingMessage): void {
    this.budget?.delete(message);
  }

  private block(flow: Flow, blockReason: BlockReason): void {
    if (blockReason === 'congested') counters.congestedSends++;
    else counters.blockedSends++;
    flow.sendQueue.block(flow);
  }

  flush(options: WaitOptions): Promise<void> {
    return this.outstanding === 0 ? DONE : this.flushes.add(this.issued, this.outstanding, options);
  }

  /** Fails the flushes that wait for a message which an eviction is dropping. */
  lost({ index }: OutgoingMessage, error: DatError): void {
    this.flushes.fail(index, error);
  }

  settled(message: OutgoingMessage): void {
    if (message.cost === 0) this.budget?.delete(message);
    this.outstanding--;
    this.flushes.settled(message.index);
  }

  cancel({ address, port, servicePort }: RdsAddress): number {
    checkInteger('port', port, 0, 65535);
    const sendQueue = this.connections.existingSendQueue(address, servicePort, this.typeOfService);
    if (sendQueue === undefined) return 0;
    const error = new DatError('DAT_ABORT', 'What was sent to that destination was cancelled');
    return sendQueue.cancel((flow) => flow.owner === this && flow.port === port, error);
  }

  close(error: DatError): void {
    this.flushes.fail(-1, error);
    this.lastFlow = undefined;
    for (const sendQueue of this.connections.sendQueues())
      sendQueue.cancel((flow) => flow.owner === this, error);
  }
}

function overBudget(flow: Flow, { limit }: WaitingBudget): DatError {
  const message =
    `The message was not sent: the socket's waiting sends are at its maxBufferedAmount of ${limit} ` +
    'bytes, and this destination is among the furthest behind';
  return markPeerError(new DatError('DAT_INSUFFICIENT_RESOURCES', message), (error) =>
    flow.report(error),
  );
}
