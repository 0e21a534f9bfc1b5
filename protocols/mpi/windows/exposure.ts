/** One rank's memory in a window, and what the other ranks are told of it. */
import {
  DatError,
  type LocalMemoryRegion,
  RemoteSegment,
  type Segment,
} from '../../../dat/index.js';
import { checkInteger, checkView, invalidParameter } from '../../../support/arguments.js';
import { violation } from '../errors.js';
import type { Peer } from '../peer.js';
import {
  allocate,
  elementSize,
  isTypedArray,
  nameOf,
  suits,
  type Type,
  type TypedArray,
  type TypedArrayType,
  typeOf,
  viewOf,
} from '../values.js';
import type { Door } from './lane.js';
import type { OneSided } from './one-sided.js';

/** What a rank tells the others. */
interface Card {
  readonly type: Type;
  readonly door: Door;
  readonly memory: Parameters<typeof RemoteSegment.from>[0];
}

/** Another rank's memory in a window. */
export interface Target {
  readonly worldRank: number;
  readonly door: Door;
  readonly memory: RemoteSegment;
}

const NO_MEMORY = { address: 0, length: 0, key: 0 };
const MAX_ELEMENTS = 2 ** 32;

function sampleOf(type: unknown): TypedArray {
  const isType = type !== Buffer && typeof type === 'function' && 'BYTES_PER_ELEMENT' in type;
  const sample: unknown = isType ? new (type as TypedArrayType)(0) : undefined;
  if (isTypedArray(sample)) return sample;
  throw invalidParameter("A window's memory", 'a typed array, or its type and a length', type);
}

/** What a window is made of: the program's array, or so many bytes of new memory. */
export type Source = TypedArray | { readonly type: Type; readonly size: number };

export function sourceOf(memory: unknown, length: unknown): Source {
  if (isTypedArray(memory)) return checkView("A window's memory", memory);
  const type = typeOf(sampleOf(memory));
  return { type, size: checkInteger('length', length, 0, MAX_ELEMENTS) * elementSize(type) };
}

export class Exposure {
  readonly data: TypedArray;
  /** An empty window has none. */
  private readonly region: LocalMemoryRegion | undefined;

  constructor(
    private readonly oneSided: OneSided,
    memory: Source,
  ) {
    const { zone } = oneSided;
    const atomic = zone.adapter.attributes.atomics ? (['remote-atomic'] as const) : [];
    const options = { access: ['remote-read', 'remote-write', ...atomic] } as const;
    if (isTypedArray(memory)) {
      this.data = memory;
      this.region = memory.length === 0 ? undefined : zone.register(memory, options);
    } else {
      const { type, size } = memory;
      this.region = size === 0 ? undefined : zone.allocate(size, options);
      const bytes = this.region?.bytes ?? allocate(type, 0);
      this.data = viewOf(type, bytes.buffer, bytes.byteOffset, size);
    }
    oneSided.windows++;
  }

  get card(): Card {
    const { address, length, key } = this.region?.remote() ?? NO_MEMORY;
    return { type: typeOf(this.data), door: this.oneSided.door, memory: { address, length, key } };
  }

  targetOf(card: unknown, worldRank: number): Target {
    const { type, door, memory } = (card ?? {}) as Partial<Card>;
    if (type === undefined || door === undefined || memory === undefined) {
      throw violation(`Rank ${worldRank} described its window wrongly`);
    }
    if (!suits(type, this.data)) {
      const types = `${nameOf(type)} where this rank has ${nameOf(typeOf(this.data))}`;
      throw new DatError('DAT_INVALID_PARAMETER', `Rank ${worldRank} made its window of ${types}`);
    }
    const { host, port, ticket } = door;
    return { worldRank, door: { host, port, ticket }, memory: RemoteSegment.from(memory) };
  }

  /** The segment of an array that lies in this memory. */
  segmentOf({ buffer, byteOffset, byteLength }: TypedArray): Segment | undefined {
    const offset = byteOffset - this.data.byteOffset;
    const isInside = offset >= 0 && offset + byteLength <= this.data.byteLength;
    return isInside && buffer === this.data.buffer
      ? this.region?.segment(offset, byteLength)
      : undefined;
  }

  sync(): void {
    this.region?.sync();
  }

  /** Freeing memory that the window made wipes it, so that waits for the messages that use it. */
  close(peers: Iterable<Peer>): void {
    const users = [...peers].flatMap((peer) => peer.callsUsing(this.data.buffer));
    const free = (): void => this.region?.close();
    if (users.length === 0) free();
    else void Promise.allSettled(users).then(free);
    this.oneSided.windows--;
  }
}
