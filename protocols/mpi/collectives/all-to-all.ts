/**
 * All-to-all. Each block is one message, whose head carries its type and length. Every rank starts
 * with the rank after it, so that they do not all send to the same one at once.
 *
 * A rank first sends all its blocks, and probes for the others'. That receives the short ones. The
 * long ones wait at their senders until every length is known, and then move straight into place.
 */
import type { DatError } from '../../../dat/index.js';
import type { Coroutine, Waitable } from '../../../runtime/coroutine.js';
import type { Pending } from '../../../runtime/pending.js';
import { NO_BYTES } from '../../../support/arguments.js';
import { Limit } from '../format.js';
import {
  allocate,
  bodyOf,
  byteLengthOf,
  copy,
  isCompatible,
  rangeOf,
  Type,
  type TypedArray,
  typeOf,
  valueOf,
  viewOf,
} from '../values.js';
import { type Block, isList, type LocalBlock, resultBuffersOf, type Targets } from './blocks.js';
import { type Group, Unreceived } from './group.js';
import { partsOf } from './patterns.js';

/** How many long blocks a rank receives at once. Each may need a staging buffer. */
const MAX_LONG_RECEIVES = 16;
const MAX_SPARE_BYTES = 256 << 10;

/**
 * The sends that did not finish at once. Only the last round can wait for them, since a long one
 * finishes only after its receiver's first round. A failure must still end any round.
 */
class OpenSends {
  private readonly sends: Waitable[] = [];
  private round: Pending<void> | undefined = undefined;

  constructor(private readonly group: Group) {}

  add(send: Waitable): void {
    this.sends.push(send);
    send.observe(() => send.rejection && this.round?.reject(send.rejection.error as DatError));
  }

  /** Returns what to yield to wait for the receives alone. */
  waitForReceives(): Waitable | undefined {
    this.round = this.group.waitAll();
    return this.sends.find(({ rejection }) => rejection !== undefined) ?? this.round;
  }

  /** Returns what to yield to wait for the sends and the receives. */
  waitAll(): Waitable | undefined {
    for (const send of this.sends) this.group.addToRound(send);
    return this.group.waitAll();
  }
}

/** Stands for a value that has been decoded already, and that no `into` can take. */
const DECODED: Block = { type: Type.serialized, length: 0, body: NO_BYTES, isUserBuffer: false };

function blockOfResult(result: unknown): Block {
  if (result instanceof Unreceived) {
    return { type: result.type, length: result.length, body: undefined, isUserBuffer: false };
  }
  const type = typeOf(result);
  if (type === Type.serialized) return DECODED;
  const body = bodyOf(type, result);
  return { type, length: byteLengthOf(body, type), body, isUserBuffer: false };
}

/** Puts each block in its place. `probed` has the result of the probe for each other rank. */
function* finish(
  group: Group,
  own: LocalBlock,
  probed: readonly unknown[],
  into: Targets,
  sends: OpenSends,
): Coroutine<unknown[]> {
  const blocks = probed.map((result, rank) => (rank === group.rank ? own : blockOfResult(result)));
  const results = resultBuffersOf(group, blocks, into);
  for (let distance = 1, started = 0; distance < group.size; distance++) {
    const from = group.rankAt(-distance);
    if (blocks[from].body !== undefined) continue;
    group.startReceive(from, results[from]);
    if (++started % MAX_LONG_RECEIVES === 0) yield sends.waitForReceives();
  }
  yield sends.waitAll();
  return blocks.map((block, rank) =>
    block === DECODED ? probed[rank] : valueOf(block.type, results[rank]),
  );
}

export function* allToAll(
  group: Group,
  outgoing: readonly LocalBlock[],
  into: Targets,
): Coroutine<unknown[]> {
  const { rank, size } = group;
  if (!group.hasConnectedAhead) yield* group.connectAhead();
  const sends = new OpenSends(group);
  for (let distance = 1; distance < size; distance++) {
    const to = group.rankAt(distance);
    const send = group.startLoneSend(to, outgoing[to].type, outgoing[to].body);
    if (send !== undefined) sends.add(send);
  }
  const guesses = isList(into) ? into : undefined;
  const probes = new Array<{ readonly result: unknown } | undefined>(size).fill(undefined);
  for (let distance = 1; distance < size; distance++) {
    const from = group.rankAt(-distance);
    probes[from] = group.startProbe(from, guesses?.[from]);
  }
  yield sends.waitForReceives();
  const probed = probes.map((probe, from) => (probe ? probe.result : guesses?.[from]));
  return yield* finish(group, outgoing[rank], probed, into, sends);
}

/** An array with an equal part for each rank. */
interface Scratch {
  readonly type: Type;
  /** Of one part, in bytes. */
  readonly length: number;
  readonly whole: TypedArray;
  readonly parts: readonly TypedArray[];
}

/** The scratch array of the last call that succeeded, unless a call is using it. */
let spare: Scratch | undefined;

function takeScratch(type: Type, length: number, size: number): Scratch {
  const scratch = spare;
  spare = undefined;
  if (scratch?.type === type && scratch.length === length && scratch.parts.length === size) {
    return scratch;
  }
  const whole = allocate(type, length * size);
  return { type, length, whole, parts: partsOf(whole, size) };
}

/** Whether `data` divides into equal short blocks, and `into` can take as many. */
export function suitsEvenAllToAll(data: unknown, into: Targets, size: number): data is TypedArray {
  const type = typeOf(data);
  if (type >= Type.number || into === undefined || isList(into)) return false;
  const length = byteLengthOf(data as TypedArray, type);
  return (
    length > 0 &&
    length <= size * Limit.eager &&
    (data as TypedArray).length % size === 0 &&
    isCompatible(type, into) &&
    length <= byteLengthOf(into, type)
  );
}

/**
 * `allToAll` with the same messages, for a rank that expects blocks like its own, and so allocates
 * nothing for them. They arrive in a scratch array: another length would move every later block in
 * `into`, which may also be `data`.
 */
export function* evenAllToAll(
  group: Group,
  data: TypedArray,
  into: TypedArray,
): Coroutine<unknown[]> {
  const { rank, size } = group;
  if (!group.hasConnectedAhead) yield* group.connectAhead();
  const type = typeOf(data);
  const count = data.length / size;
  const length = byteLengthOf(data, type) / size;
  const { buffer, byteOffset } = data;
  let sends: OpenSends | undefined;
  for (let distance = 1; distance < size; distance++) {
    const to = group.rankAt(distance);
    const body = viewOf(type, buffer, byteOffset + to * length, length);
    const send = group.startLoneSend(to, type, body);
    if (send !== undefined) (sends ??= new OpenSends(group)).add(send);
  }
  // The rest of the preparation is done while the messages are on their way.
  const scratch = takeScratch(type, length, size);
  const { whole, parts } = scratch;
  copy(viewOf(type, buffer, byteOffset + rank * length, length), parts[rank]);
  const results = [];
  for (let from = 0; from < size; from++) {
    results.push(count === into.length ? into : rangeOf(into, from * count, (from + 1) * count));
  }
  let probes: ({ readonly result: unknown } | undefined)[] | undefined;
  for (let distance = 1; distance < size; distance++) {
    const from = group.rankAt(-distance);
    const probe = group.startProbe(from, parts[from]);
    if (probe !== undefined) (probes ??= new Array<undefined>(size))[from] = probe;
  }
  if (probes !== undefined) {
    yield sends === undefined ? group.waitAll() : sends.waitForReceives();
    if (probes.some((probe) => probe?.result instanceof Unreceived)) {
      const probed = parts.map((part, from) => probes[from]?.result ?? part);
      return yield* finishUneven(group, probed, into, sends ?? new OpenSends(group));
    }
  }
  if (sends !== undefined) yield sends.waitAll();
  copy(whole, into);
  if (length * size <= MAX_SPARE_BYTES) spare = scratch;
  return results;
}

/** Receives all the blocks apart from `into`, which a send may be reading until the end. */
function* finishUneven(
  group: Group,
  probed: readonly unknown[],
  into: TypedArray,
  sends: OpenSends,
): Coroutine<unknown[]> {
  // This throws for a block that `into` cannot take, before that block is received.
  const blocks = probed.map(blockOfResult);
  const places = resultBuffersOf(
    group,
    blocks.map((block) => ({ ...block, body: undefined })),
    into,
  );
  const values = yield* finish(group, blocks[group.rank] as LocalBlock, probed, undefined, sends);
  return blocks.map(({ type }, from) =>
    valueOf(type, copy(bodyOf(type, values[from]), places[from])),
  );
}
