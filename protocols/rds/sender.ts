/** A socket's sending side, over all its connections. */
import { DatError, type WaitOptions } from '../../dat/index.js';
import { peerError } from '../../runtime/peer-errors.js';
import { Pending } from '../../runtime/pending.js';
import { checkInteger, NO_BYTES } from '../../support/arguments.js';
import type { RdsAddress } from './address.js';
import { counters } from './counters.js';
import { type Flow, type FlowOwner, type Obstacle, Outgoing } from './flow.js';
import { Flushes } from './flushes.js';
import type { Operation } from './operation.js';
import type { Outbox } from './outbox.js';
import { WaitingBudget } from './waiting-budget.js';
import { DISCARD_PORT, FRAGMENT_SIZE } from './wire.js';

export interface Router {
  /** It makes the connection if there is none. */
  outboxFor(address: unknown, servicePort: unknown, typeOfService: number): Outbox;
  existingOutbox(address: unknown, servicePort: unknown, typeOfService: number): Outbox | undefined;
  outboxes(): Outbox[];
}

/** A send's checked options. */
export interface SendTerms extends WaitOptions {
  readonly cookie?: bigint;
}

const DONE = Promise.resolve();

export class Sender implements FlowOwner {
  buffered = 0;
  recent: Flow | undefined = undefined;
  /** Messages that are waiting, queued or unacknowledged. */
  outstanding = 0;
  private recentAddress = '';
  private recentServicePort: number | undefined = undefined;
  private issued = 0;
  private readonly flushes = new Flushes();
  private readonly budget: WaitingBudget | undefined;

  constructor(
    private readonly router: Router,
    readonly port: number,
    readonly bufferSize: number,
    private readonly typeOfService: number,
    readonly cleared: FlowOwner['cleared'],
    maxBufferedAmount = Infinity,
  ) {
    this.budget = maxBufferedAmount === Infinity ? undefined : new WaitingBudget(maxBufferedAmount);
  }

  get isBounded(): boolean {
    return this.budget !== undefined;
  }

  /** The caller guarantees that `to` is a plain copy. */
  flowTo(to: RdsAddress): Flow {
    const { recent } = this;
    const isRecent =
      recent !== undefined &&
      recent.port === to.port &&
      this.recentAddress === to.address &&
      this.recentServicePort === to.servicePort &&
      !recent.outbox.forgotten;
    return isRecent ? recent : this.route(to);
  }

  private route({ address, port, servicePort }: RdsAddress): Flow {
    checkInteger('port', port, 0, 65535);
    const outbox = this.router.outboxFor(address, servicePort, this.typeOfService);
    this.recentAddress = address;
    this.recentServicePort = servicePort;
    return this.use(outbox, port);
  }

  use(outbox: Outbox, port: number): Flow {
    const previous = this.recent;
    this.recent = outbox.flow(this, port);
    previous?.outbox.prune(previous);
    return this.recent;
  }

  /** `isText` means that `data` is our own encoding of a string. */
  send(flow: Flow, data: Uint8Array, isText: boolean, terms: SendTerms | undefined): Promise<void> {
    const obstacle = flow.outbox.obstacle(flow);
    if (obstacle === undefined) {
      flow.outbox.send(this.issue(flow, data, terms?.cookie));
      return DONE;
    }
    const message = this.issue(flow, this.holdable(flow, data, isText), terms?.cookie);
    const wait = (message.admission = Pending.watched());
    if (terms !== undefined) this.limit(message, wait, terms);
    this.wait(message, obstacle);
    return wait.promise;
  }

  private limit(message: Outgoing, wait: Pending<void>, options: WaitOptions): void {
    wait.limit('The send', options, (error) => {
      wait.rejectExpired(error, () => message.flow.report(error));
      message.admission = undefined;
      message.flow.outbox.withdraw(message);
    });
  }

  trySend(flow: Flow, data: Uint8Array, cookie?: bigint): boolean {
    const { outbox } = flow;
    const obstacle = outbox.obstacle(flow);
    if (obstacle === undefined) outbox.send(this.issue(flow, data, cookie));
    else {
      flow.refusal = obstacle;
      this.stall(flow, obstacle);
    }
    return obstacle === undefined;
  }

  /** With no `data` the peer's socket hears nothing, but an acknowledgement still comes. */
  operate(
    flow: Flow,
    operation: Operation,
    data: Uint8Array | undefined,
    isText: boolean,
    options: WaitOptions,
  ): Promise<bigint | undefined> {
    const obstacle = flow.outbox.obstacle(flow);
    const bytes = data ?? NO_BYTES;
    const held = obstacle === undefined ? bytes : this.holdable(flow, bytes, isText);
    const message = this.issue(flow, held, undefined);
    operation.onUnhandled = (error) => flow.report(error);
    message.operation = operation;
    message.usedKey = operation.remote.key;
    if (data === undefined) message.destinationPort = DISCARD_PORT;
    const { outcome } = operation;
    outcome.limit('The operation', options, (error) => {
      if (operation.expire(error)) flow.outbox.withdraw(message);
    });
    if (obstacle === undefined) flow.outbox.send(message);
    else this.wait(message, obstacle);
    return outcome.wanted();
  }

  private issue(flow: Flow, data: Uint8Array, cookie: bigint | undefined): Outgoing {
    const message = new Outgoing(flow, data, this.issued++);
    message.cookie = cookie;
    this.outstanding++;
    return message;
  }

  /** Returns the bytes that a waiting send is to hold, or throws if there is no room for it. */
  private holdable(flow: Flow, data: Uint8Array, isText: boolean): Uint8Array {
    const { budget } = this;
    if (budget?.refuses(flow, data.length)) throw overBudget(flow, budget);
    // Text may be in Node's Buffer pool, which other code can detach. A short view, such as a
    // received message, would keep its whole slab alive, which the budget does not count.
    const mustCopy = isText || (budget !== undefined && data.length <= FRAGMENT_SIZE);
    return mustCopy && data.length < data.buffer.byteLength ? new Uint8Array(data) : data;
  }

  private wait(message: Outgoing, obstacle: Obstacle): void {
    const { flow } = message;
    flow.waiting.push(message);
    this.budget?.add(message);
    this.stall(flow, obstacle);
    if (this.budget !== undefined) this.shedExcess(this.budget, flow);
  }

  private shedExcess(budget: WaitingBudget, spared: Flow): void {
    for (let message; (message = budget.excess(spared)) !== undefined;) {
      const error = overBudget(message.flow, budget);
      message.admission?.reject(error);
      message.operation?.refuse(error, 'failed');
      message.flow.outbox.withdraw(message);
    }
  }

  admitted(message: Outgoing): void {
    this.budget?.delete(message);
  }

  private stall(flow: Flow, obstacle: Obstacle): void {
    if (obstacle === 'congested') counters.congestedSends++;
    else counters.blockedSends++;
    flow.outbox.stall(flow);
  }

  flush(options: WaitOptions): Promise<void> {
    return this.outstanding === 0 ? DONE : this.flushes.add(this.issued, this.outstanding, options);
  }

  /** A flush that waits for the message must not report success. */
  lost({ index }: Outgoing, error: DatError): void {
    this.flushes.fail(index, error);
  }

  settled(message: Outgoing): void {
    if (message.cost === 0) this.budget?.delete(message);
    this.outstanding--;
    this.flushes.settled(message.index);
  }

  cancel({ address, port, servicePort }: RdsAddress): number {
    checkInteger('port', port, 0, 65535);
    const outbox = this.router.existingOutbox(address, servicePort, this.typeOfService);
    if (outbox === undefined) return 0;
    const error = new DatError('DAT_ABORT', 'What was sent to that destination was cancelled');
    return outbox.cancel((flow) => flow.owner === this && flow.port === port, error);
  }

  close(error: DatError): void {
    this.flushes.fail(-1, error);
    this.recent = undefined;
    for (const outbox of this.router.outboxes())
      outbox.cancel((flow) => flow.owner === this, error);
  }
}

function overBudget(flow: Flow, { limit }: WaitingBudget): DatError {
  const message =
    `The message was not sent: the socket's waiting sends are at its maxBufferedAmount of ${limit} ` +
    'bytes, and this destination is among the furthest behind';
  return peerError(new DatError('DAT_INSUFFICIENT_RESOURCES', message), (error) =>
    flow.report(error),
  );
}
