/** What each point-to-point call does with the message that matches it. */
import { DatError } from '../../dat/index.js';
import { withContext } from './errors.js';
import type { Envelope, Receive, ReceiveKind } from './match-table.js';
import type { Strided } from './strided.js';
import {
  elementSize,
  fitError,
  nameOf,
  type Type,
  type TypedArray,
  type TypeName,
} from './values.js';

export interface Message<T = unknown> {
  /** With `into`, the part of that array that was filled. */
  readonly data: T;
  readonly from: number;
  readonly tag: number;
}

/** Describes a message that is waiting to be received: MPI_Status. */
export interface Status {
  readonly from: number;
  readonly tag: number;
  readonly type: TypeName;
  /** The length in elements or, for a serialised value, in bytes. */
  readonly length: number;
}

/** Maps ranks in the world to ranks in a communicator. It is `undefined` if they are the same. */
export type RankMap = ReadonlyMap<number, number> | undefined;

export class Receives implements ReceiveKind {
  constructor(
    readonly call: string,
    private readonly ranks: RankMap,
  ) {}

  takes(receive: Receive, from: number, tag: number, type: Type, length: number): boolean {
    const { into } = receive;
    if (into === undefined || (length > 0 && receive.isFilledBy(type, length))) return true;
    const problem = fitError(type, length, into);
    if (problem !== undefined) this.refuse(receive, from, tag, problem);
    return problem === undefined;
  }

  protected refuse({ pending }: Receive, from: number, tag: number, problem: DatError): void {
    const sender = this.ranks?.get(from) ?? from;
    pending.reject(withContext(`${this.call} from rank ${sender} with tag ${tag}`, problem));
  }

  resultOf(data: unknown, from: number, tag: number): Message {
    return { data, from: this.ranks?.get(from) ?? from, tag };
  }
}

/** One receive into a strided view. The message arrives in `packed`, and is then unpacked. */
export class StridedReceive extends Receives {
  readonly packed: TypedArray;

  constructor(
    call: string,
    ranks: RankMap,
    readonly view: Strided,
  ) {
    super(call, ranks);
    this.packed = view.allocatePacked();
  }

  override takes(receive: Receive, from: number, tag: number, type: Type, length: number): boolean {
    const { packed, view } = this;
    const count = length / elementSize(type);
    // A longer message, or a view that has lost its memory, gets the usual error.
    let problem = fitError(type, length, packed) ?? fitError(type, 0, view.array);
    if (problem === undefined && count < view.length) {
      const message = `into is a strided view, so it needs all of ${view.length} elements, not ${count}`;
      problem = new DatError('DAT_LENGTH_ERROR', message);
    }
    if (problem !== undefined) this.refuse(receive, from, tag, problem);
    return problem === undefined;
  }

  override resultOf(_packed: unknown, from: number, tag: number): Message {
    this.view.unpack(this.packed);
    return super.resultOf(this.view, from, tag);
  }

  isPrivate(): boolean {
    return true;
  }
}

export class Probes implements ReceiveKind {
  readonly call = 'probe';

  constructor(private readonly ranks: RankMap) {}

  statusOf(from: number, tag: number, type: Type, length: number): Status {
    from = this.ranks?.get(from) ?? from;
    return { from, tag, type: nameOf(type), length: length / elementSize(type) };
  }

  takes({ pending }: Receive, from: number, tag: number, type: Type, length: number): boolean {
    pending.resolve(this.statusOf(from, tag, type, length));
    return false;
  }

  resultOf(): void {
    // Never called, since a probe consumes no message.
  }
}

export class MatchedProbes implements ReceiveKind {
  readonly call = 'matchedProbe';

  constructor(private readonly handleFor: (envelope: Envelope) => unknown) {}

  takes(): boolean {
    return true;
  }

  hold({ pending }: Receive, envelope: Envelope): void {
    pending.resolve(this.handleFor(envelope));
  }

  resultOf(): void {
    // Never called, since the message is delivered to a later receive.
  }
}
