/**
 * The side of the rendezvous of every rank but rank 0. Until a server has proved that it is this job's
 * rank 0, nothing that it does is a failure: it may be another job's, with ours yet to start.
 */
import { connect } from 'node:net';
import type { DatError } from '../../../../dat/index.js';
import { Deadline } from '../../../../runtime/deadline.js';
import { Timer } from '../../../../runtime/timers.js';
import { describePeer } from '../../../../support/host-names.js';
import { printable } from '../../../../support/printable.js';
import { protocolViolation } from '../../errors.js';
import { Connection } from './connection.js';
import { type Frame, FrameKind, MaxText } from './format.js';
import { loopbackAddresses, resolveRoot, SECRET_VARIABLE } from './meeting.js';
import { Rendezvous } from './rendezvous.js';

const FIRST_BACK_OFF_MS = 10;
const MAX_BACK_OFF_MS = 250;
/**
 * Rank 0 takes the first free port, so a round of attempts stops at one where nobody listens. Once in
 * this many rounds it goes on, since whatever held that port may have left.
 */
const FULL_ROUND = 12;
const GREETING_LIMIT_MS = 10_000;
/** This many refusals are unlikely to be by chance, and get a warning. */
const WARNING_REFUSALS = 10;

export class Member extends Rendezvous {
  readonly printsCause = true;
  private root: Connection | undefined = undefined;
  /** The open attempts, by address and port, each with the function that ends it. */
  private readonly attempts = new Map<string, () => void>();
  private readonly heldPorts = new Set<number>();
  private refusal: string | undefined = undefined;
  private refusals = 0;
  private lastError = 'no answer';
  private result: string | undefined = undefined;

  get obstacle(): string | undefined {
    if (this.root !== undefined) return undefined;
    const { host, ports } = this.meeting;
    const where = describePeer(host, ports[0]);
    return this.refusal ?? `rank 0 has not been found at ${where} (${this.lastError})`;
  }

  async exchange(text: string): Promise<string> {
    this.root?.send(FrameKind.data, this.rank, text);
    await this.until(() => this.result !== undefined);
    const result = this.result as string;
    this.result = undefined;
    return result;
  }

  finalize(): Promise<void> {
    this.root?.close();
    return Promise.resolve();
  }

  abort(_status: number, rank: number, cause: string): void {
    this.root?.send(FrameKind.abort, rank, cause);
  }

  override stop(error: DatError): void {
    super.stop(error);
    this.endAttempts();
  }

  protected async meet(): Promise<void> {
    const loopback = await loopbackAddresses(this.meeting);
    for (let round = 1; this.root === undefined; round++) {
      // The name may not exist until rank 0 has been started, as in Kubernetes.
      const addresses = loopback ?? (await this.resolve());
      if (this.error !== undefined) throw this.error;
      for (const port of this.meeting.ports) {
        for (const address of addresses) this.attempt(address, port);
        if (!this.heldPorts.has(port) && round % FULL_ROUND !== 0) break;
      }
      await this.pause(Math.min(FIRST_BACK_OFF_MS * 2 ** round, MAX_BACK_OFF_MS));
    }
  }

  private resolve(): Promise<string[]> {
    return resolveRoot(this.meeting).catch((error: unknown) => {
      this.lastError = (error as Error).message;
      return [];
    });
  }

  private async pause(delayMs: number): Promise<void> {
    let isOver = false;
    const timer = Timer.after(delayMs, () => {
      isOver = true;
      this.notify();
    });
    await this.until(() => isOver || this.root !== undefined).finally(() => timer.cancel());
  }

  private attempt(host: string, port: number): void {
    const where = describePeer(host, port);
    if (this.root !== undefined || this.attempts.has(where)) return;
    const end = (): void => {
      this.attempts.delete(where);
      deadline.cancel();
      if (connection !== this.root) connection.close();
    };
    const refusedFor = (reason: string): void => {
      end();
      this.refusal = `the server at ${where} is not this job's rank 0: ${printable(reason)}`;
      if (++this.refusals === WARNING_REFUSALS) this.warn();
    };
    const deadline = Deadline.after(GREETING_LIMIT_MS, end).unref();
    let stage: 'connecting' | 'connected' | 'greeted' = 'connecting';
    const socket = connect({ host, port }, () => {
      stage = 'connected';
      this.heldPorts.add(port);
    });
    const connection: Connection = new Connection(socket, this.meeting, {
      onGreeting: () => {
        if (!connection.isTrusted()) throw new Error('another user has it, and there is no secret');
        // Rank 0 counts on a rank once it has read its hello, so from here on there is no limit.
        deadline.cancel();
        stage = 'greeted';
        connection.greet();
        connection.send(FrameKind.hello, this.rank, `${this.size}`);
      },
      onFrame: ({ kind, text }) => {
        if (kind === FrameKind.welcome) this.adopt(connection);
        else refusedFor(text);
      },
      onEnd: (error) => {
        if (stage === 'greeted') refusedFor(`it has another ${SECRET_VARIABLE}, or another job`);
        else if (stage === 'connected') refusedFor(error?.message ?? 'it hung up');
        else {
          end();
          this.heldPorts.delete(port);
          if (port === this.meeting.ports[0]) this.lastError = error?.message ?? this.lastError;
        }
      },
    });
    this.attempts.set(where, end);
  }

  private adopt(connection: Connection): void {
    this.root = connection;
    this.endAttempts();
    connection.codec.maxText = MaxText.fromRoot;
    connection.handler = {
      onFrame: (frame) => this.hear(frame),
      onEnd: (error) => this.lose(0, error),
    };
    this.notify();
  }

  private endAttempts(): void {
    for (const end of this.attempts.values()) end();
  }

  private hear({ kind, rank, text }: Frame): void {
    if (kind === FrameKind.abort && rank < this.size) this.events.rankFailed(rank, text);
    else if (kind === FrameKind.goodbye) this.root?.close();
    else if (kind === FrameKind.data && this.result === undefined) this.result = text;
    else throw protocolViolation(`it sent a frame of kind ${kind} out of turn`);
    this.notify();
  }
}
