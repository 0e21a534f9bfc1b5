/** Rank 0's side of the rendezvous: it listens until every rank has come, and then relays. */
import { once } from 'node:events';
import { createServer, isIP, type Server, type Socket } from 'node:net';
import { DatError } from '../../../../dat/index.js';
import { Deadline } from '../../../../runtime/deadline.js';
import { BySource } from '../../../../support/by-source.js';
import { canonical, findAddress, isLinkLocal, isLoopback } from '../../../../support/ip.js';
import { protocolViolation } from '../../errors.js';
import { outwardAddresses } from '../hosts.js';
import type { Combine } from '../launcher.js';
import { Connection } from './connection.js';
import { type Frame, FrameKind, MaxText } from './format.js';
import { loopbackAddresses } from './meeting.js';
import { Rendezvous } from './rendezvous.js';

/** The bounds on clients that have not proved themselves. A rank that is dropped tries again. */
export const MAX_CALLERS = 256;
const HELLO_LIMIT_MS = 10_000;
const MAX_NAMED_RANKS = 8;

interface Caller {
  readonly connection: Connection;
  readonly deadline: Deadline;
}

export class Root extends Rendezvous {
  readonly printsCause = false;
  reachedAt: string | undefined = undefined;
  private server: Server | undefined = undefined;
  private port = 0;
  private readonly callers = new BySource<Caller>();
  private readonly members = new Map<number, Connection>();
  /** By rank, the parts of the current exchange. */
  private readonly parts = new Map<number, string>();

  get obstacle(): string | undefined {
    const count = this.size - 1 - this.members.size;
    if (count === 0 || this.server === undefined) return undefined;
    const named = [];
    for (let rank = 1; named.length < Math.min(count, MAX_NAMED_RANKS); rank++) {
      if (!this.members.has(rank)) named.push(rank);
    }
    const list =
      named.join(', ') + (count > named.length ? ` and ${count - named.length} more` : '');
    return `${count === 1 ? `rank ${list} has` : `ranks ${list} have`} not come to port ${this.port}`;
  }

  async exchange(text: string, combine: Combine): Promise<string> {
    this.parts.set(0, text);
    await this.until(() => this.parts.size === this.size);
    const texts = Array.from({ length: this.size }, (_, rank) => this.parts.get(rank) as string);
    this.parts.clear();
    const result = await combine(texts);
    if (this.error !== undefined) throw this.error;
    for (const member of this.members.values()) member.send(FrameKind.data, 0, result);
    return result;
  }

  finalize(): Promise<void> {
    for (const member of this.members.values()) {
      member.send(FrameKind.goodbye, 0);
      member.close();
    }
    return Promise.resolve();
  }

  abort(_status: number, rank: number, cause: string): void {
    for (const member of this.members.values()) member.send(FrameKind.abort, rank, cause);
  }

  override stop(error: DatError): void {
    super.stop(error);
    this.stopListening();
  }

  protected async meet(): Promise<void> {
    const { host } = this.meeting;
    const loopback = await loopbackAddresses(this.meeting);
    // A name, or an address that is translated on its way, may lead to any of our interfaces.
    const own = isIP(host) === 0 ? undefined : findAddress(outwardAddresses(), host);
    try {
      await this.listen(loopback?.[0] ?? own);
      await this.until(() => this.members.size === this.size - 1);
    } finally {
      this.stopListening();
    }
  }

  private async listen(host: string | undefined): Promise<void> {
    const { ports } = this.meeting;
    let cause;
    for (const port of ports) {
      const server = createServer((socket) => this.greet(socket));
      try {
        const backlog = this.size + MAX_CALLERS;
        await once(server.listen({ host, port, backlog, exclusive: true }), 'listening');
        // An accept fails when descriptors run out, and the rank then tries again.
        this.server = server.on('error', () => undefined).unref();
        this.port = port;
        return;
      } catch (error) {
        cause = error as Error;
      }
    }
    const message = `Rank 0 can listen on none of the ports ${ports.join(', ')}`;
    throw new DatError('DAT_CONN_QUAL_IN_USE', `${message}: ${cause?.message ?? ''}`, { cause });
  }

  private stopListening(): void {
    this.server?.close();
    this.server = undefined;
    for (const caller of this.callers) this.drop(caller);
  }

  private greet(socket: Socket): void {
    const drop = (): void => this.drop(caller);
    const onFrame = (frame: Frame): void => this.admit(caller, frame);
    const caller: Caller = {
      connection: new Connection(socket, this.meeting, { onFrame, onEnd: drop }),
      deadline: Deadline.after(HELLO_LIMIT_MS, drop).unref(),
    };
    caller.connection.greet();
    this.callers.add(socket.remoteAddress ?? '', caller);
    if (this.callers.size > MAX_CALLERS) this.drop(this.callers.oldestOfLargest() ?? caller);
  }

  private drop(caller: Caller): void {
    this.callers.delete(caller);
    caller.deadline.cancel();
    caller.connection.close();
  }

  private admit(caller: Caller, hello: Frame): void {
    const { connection } = caller;
    const { rank } = hello;
    const reason = this.whyRefused(connection, hello);
    if (reason !== undefined) {
      connection.send(FrameKind.refused, 0, reason);
      this.drop(caller);
      return;
    }
    this.callers.delete(caller);
    caller.deadline.cancel();
    this.members.set(rank, connection);
    const local = canonical(connection.socket.localAddress ?? '::1');
    if (!isLoopback(local) && !isLinkLocal(local)) this.reachedAt ??= local;
    connection.codec.maxText = MaxText.toRoot;
    connection.handler = {
      onFrame: (frame) => this.hear(rank, frame),
      onEnd: (error) => this.lose(rank, error),
    };
    connection.send(FrameKind.welcome, 0);
    this.notify();
  }

  private whyRefused(connection: Connection, { kind, rank, text }: Frame): string | undefined {
    if (!connection.isTrusted()) return 'it belongs to another user';
    if (kind !== FrameKind.hello) return 'it expected a hello';
    if (text !== `${this.size}` || rank >= this.size) return `its job has ${this.size} ranks`;
    return rank === 0 || this.members.has(rank) ? `its job has a rank ${rank} already` : undefined;
  }

  private hear(from: number, { kind, rank, text }: Frame): void {
    if (kind === FrameKind.abort && rank < this.size) this.events.rankFailed(rank, text);
    else if (kind === FrameKind.data && !this.parts.has(from)) this.parts.set(from, text);
    else throw protocolViolation(`it sent a frame of kind ${kind} out of turn`);
    this.notify();
  }
}
