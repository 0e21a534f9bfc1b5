/** A socket's sending side, over all its connections. */
import { DatError, type WaitOptions } from '../../dat/index.js';
import { checkInteger, invalidParameter, NO_BYTES, Pending } from '../../dat/support.js';
import type { RdsAddress } from './address.js';
import { counters } from './counters.js';
import { type Flow, type FlowOwner, type Obstacle, Outgoing } from './flow.js';
import type { Operation } from './operation.js';
import type { Outbox } from './outbox.js';
import { DISCARD_PORT } from './wire.js';

export interface Router {
  /** It makes the connection if there is none. */
  outboxFor(address: unknown, servicePort: unknown, typeOfService: number): Outbox;
  outboxes(): Outbox[];
}

interface Flush {
  /** It waits for the `remaining` messages whose index is below this. */
  readonly before: number;
  remaining: number;
  readonly wait: Pending<void>;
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
  private flushes: Flush[] = [];

  constructor(
    private readonly router: Router,
    readonly port: number,
    readonly bufferSize: number,
    private readonly typeOfService: number,
    readonly cleared: FlowOwner['cleared'],
  ) {}

  flowTo(to: RdsAddress): Flow {
    const { recent } = this;
    const isRecent =
      recent !== undefined &&
      recent.port === to?.port &&
      this.recentAddress === to.address &&
      this.recentServicePort === to.servicePort &&
      !recent.outbox.forgotten;
    return isRecent ? recent : this.route(to);
  }

  private route(to: RdsAddress): Flow {
    if (typeof to !== 'object' || to === null) {
      throw invalidParameter('The destination', 'an object with an address and a port', to);
    }
    const { address, port, servicePort } = to;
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

  send(flow: Flow, data: Uint8Array, cookie?: bigint, options?: WaitOptions): Promise<void> {
    const message = this.issue(flow, data, cookie);
    if (this.enqueue(message)) return DONE;
    const wait = (message.admission = new Pending());
    if (options !== undefined) this.limit(message, wait, options);
    return wait.promise;
  }

  private limit(message: Outgoing, wait: Pending<void>, options: WaitOptions): void {
    wait.limit('The send', options, (error) => {
      wait.reject(error);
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
    options: WaitOptions,
  ): Promise<bigint | undefined> {
    const message = this.issue(flow, data ?? NO_BYTES, undefined);
    message.operation = operation;
    message.usedKey = operation.remote.key;
    if (data === undefined) message.destinationPort = DISCARD_PORT;
    const { outcome } = operation;
    outcome.limit('The operation', options, (error) => {
      if (operation.expire(error)) flow.outbox.withdraw(message);
    });
    this.enqueue(message);
    return outcome.promise;
  }

  private issue(flow: Flow, data: Uint8Array, cookie: bigint | undefined): Outgoing {
    const message = new Outgoing(flow, data, this.issued++);
    message.cookie = cookie;
    this.outstanding++;
    return message;
  }

  /** Says whether it was admitted at once. */
  private enqueue(message: Outgoing): boolean {
    const { flow } = message;
    const obstacle = flow.outbox.obstacle(flow);
    if (obstacle === undefined) flow.outbox.send(message);
    else {
      flow.waiting.push(message);
      this.stall(flow, obstacle);
    }
    return obstacle === undefined;
  }

  private stall(flow: Flow, obstacle: Obstacle): void {
    if (obstacle === 'congested') counters.congestedSends++;
    else counters.blockedSends++;
    flow.outbox.stall(flow);
  }

  flush(options: WaitOptions): Promise<void> {
    if (this.outstanding === 0) return DONE;
    const flush = { before: this.issued, remaining: this.outstanding, wait: new Pending<void>() };
    this.flushes.push(flush);
    flush.wait.limit('The flush', options, (error) => {
      flush.wait.reject(error);
      this.flushes = this.flushes.filter((each) => each !== flush);
    });
    return flush.wait.promise;
  }

  settled({ index }: Outgoing): void {
    this.outstanding--;
    const { flushes } = this;
    for (let at = flushes.length - 1; at >= 0 && index < flushes[at].before; at--) {
      flushes[at].remaining--;
    }
    while (flushes.length > 0 && flushes[0].remaining === 0) flushes.shift()?.wait.resolve();
  }

  cancel(to: RdsAddress): number {
    const { outbox, port } = this.flowTo(to);
    const error = new DatError('DAT_ABORT', 'What was sent to that destination was cancelled');
    return outbox.cancel((flow) => flow.owner === this && flow.port === port, error);
  }

  close(error: DatError): void {
    for (const { wait } of this.flushes.splice(0)) wait.rejectHandled(error);
    this.recent = undefined;
    for (const outbox of this.router.outboxes())
      outbox.cancel((flow) => flow.owner === this, error);
  }
}
