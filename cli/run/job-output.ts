/**
 * Where the ranks' standard output and error go.
 *
 * | Ours is            | A rank gets                                               |
 * | ------------------ | --------------------------------------------------------- |
 * | Any, with a prefix | A pipe of its own, which we relay                         |
 * | A file or terminal | The same descriptor                                       |
 * | A pipe             | That pipe, opened anew                                    |
 * | A socket           | One pipe for all the ranks, opened anew, which we relay   |
 *
 * A socket will not do because `/dev/stdout` cannot be opened on one. A pipe is opened anew because
 * Node changes O_NONBLOCK as it starts and exits, which would affect every rank that shared the flag.
 */
import { closeSync, constants, fstatSync, openSync, readSync } from 'node:fs';
import { Socket } from 'node:net';
import { PassThrough, type Transform } from 'node:stream';
import { finished } from 'node:stream/promises';
import { createPipe } from '../../ffi/libc/pipe.js';
import { prefixLines } from './output.js';

/** The most that a pipe holds, unless root has raised the limit. */
const MAX_PIPE_SIZE = 1 << 20;

type Destination = typeof process.stdout | typeof process.stderr;

export interface RankOutput {
  /** The rank's standard output and error. */
  readonly descriptors: number[];
  /** Closes our copies of `descriptors`. */
  handedOver(): void;
  /** Passes on the rest of the output, once the rank has ended. */
  finish(): Promise<unknown>;
}

/** Copies what is written to a new pipe into one of our own streams. */
class Relay {
  readonly writeEnd: number;
  private readonly readEnd: number;
  private readonly reader: Socket;

  constructor(
    private readonly filter: Transform,
    private readonly to: Destination,
  ) {
    ({ readEnd: this.readEnd, writeEnd: this.writeEnd } = createPipe());
    this.reader = new Socket({ fd: this.readEnd, readable: true, writable: false });
    this.reader.pipe(filter).pipe(to, { end: false });
    // If the reader of our output has gone, close the pipe too, or its writers would block.
    to.on('error', () => this.reader.destroy());
  }

  /** Resolves when everything has been given to the stream, however slowly that is being read. */
  async finish(): Promise<void> {
    const { reader, filter, to } = this;
    if (!reader.destroyed && !filter.writableEnded) this.takeRest();
    filter.unpipe(to).on('data', (chunk: Buffer) => to.write(chunk));
    await finished(filter.end().resume());
  }

  /** Takes what is in the pipe now. A daemon that a rank has left may hold it open for ever. */
  private takeRest(): void {
    const { reader, filter } = this;
    reader.unpipe(filter).pause();
    for (let chunk; (chunk = reader.read() as Buffer | null) !== null;) filter.write(chunk);
    const rest = Buffer.allocUnsafe(MAX_PIPE_SIZE);
    try {
      filter.write(Buffer.from(rest.subarray(0, readSync(this.readEnd, rest))));
    } catch {
      // EAGAIN: the pipe is empty.
    }
    reader.destroy();
  }
}

export class JobOutput {
  private readonly destinations: Destination[] = [process.stdout, process.stderr];
  /** The relay for each socket, by its inode, so that `2>&1` keeps the order of the two streams. */
  private readonly shared = new Map<number, Relay>();

  constructor(private readonly prefix: boolean) {
    for (const stream of this.destinations) stream.setMaxListeners(0);
  }

  open(rank: number): RankOutput {
    const relays: Relay[] = [];
    const opened: number[] = [];
    const descriptors = this.destinations.map((to) => {
      if (this.prefix) {
        const relay = new Relay(prefixLines(`[${rank}] `), to);
        relays.push(relay);
        opened.push(relay.writeEnd);
        return relay.writeEnd;
      }
      const descriptor = this.sharedBy(to);
      const own = reopenPipe(descriptor);
      if (own !== undefined) opened.push(own);
      return own ?? descriptor;
    });
    return {
      descriptors,
      handedOver: () => opened.forEach((descriptor) => closeSync(descriptor)),
      finish: () => Promise.all(relays.map((relay) => relay.finish())),
    };
  }

  /** Call this when every rank has ended. */
  async finish(): Promise<void> {
    for (const relay of this.shared.values()) {
      closeSync(relay.writeEnd);
      await relay.finish();
    }
  }

  private sharedBy(to: Destination): number {
    const stats = fstatSync(to.fd);
    if (!stats.isSocket()) return to.fd;
    const relay = this.shared.get(stats.ino) ?? new Relay(new PassThrough(), to);
    this.shared.set(stats.ino, relay);
    return relay.writeEnd;
  }
}

/** Returns `undefined` unless it is a pipe that has a reader, and that this user may open. */
function reopenPipe(descriptor: number): number | undefined {
  if (!fstatSync(descriptor).isFIFO()) return undefined;
  try {
    return openSync(`/proc/self/fd/${descriptor}`, constants.O_WRONLY | constants.O_NONBLOCK);
  } catch {
    return undefined;
  }
}
