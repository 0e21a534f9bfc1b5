/** This rank's memory in a window, and the descriptor by which other ranks reach it. */
import {
  DatError,
  type LocalMemoryRegion,
  RemoteSegment,
  type Segment,
} from '../../../dat/index.js';
import { checkInteger, checkView, invalidParameter } from '../../../support/arguments.js';
import { protocolViolation } from '../errors.js';
import type { Peer } from '../peer.js';
import {
  allocate,
  elementSize,
  isTypedArray,
  nameOf,
  isCompatible,
  type Type,
  type TypedArray,
  type TypedArrayType,
  typeOf,
  viewOf,
} from '../values.js';
import type { ListenerAddress } from './rma-connection.js';
import type { RmaNetwork } from './rma-network.js';

/**
 * What the ranks exchange in `createWindow`. It is serialised, so the field names are wire format.
 */
interface WindowDescriptor {
  readonly type: Type;
  /** The rank's `ListenerAddress`, in which `ticket` is the token. */
  readonly door: { readonly host: string; readonly port: number; readonly ticket: Uint8Array };
  readonly memory: Parameters<typeof RemoteSegment.from>[0];
}

/** Another rank's memory in a window. */
export interface Target {
  readonly worldRank: number;
  readonly listener: ListenerAddress;
  readonly memory: RemoteSegment;
}

const NO_MEMORY = { address: 0, length: 0, key: 0 };
const MAX_ELEMENTS = 2 ** 32;

/** Checks that `type` constructs typed arrays, and returns an empty one. */
function sampleOf(type: unknown): TypedArray {
  const isType = type !== Buffer && typeof type === 'function' && 'BYTES_PER_ELEMENT' in type;
  const sample: unknown = isType ? new (type as TypedArrayType)(0) : undefined;
  if (isTypedArray(sample)) return sample;
  throw invalidParameter("A window's memory", 'a typed array, or its type and a length', type);
}

/** What a window is made of: the application's array, or `size` bytes of new memory. */
export type Source = TypedArray | { readonly type: Type; readonly size: number };

export function sourceOf(memory: unknown, length: unknown): Source {
  if (isTypedArray(memory)) return checkView("A window's memory", memory);
  const type = typeOf(sampleOf(memory));
  return { type, size: checkInteger('length', length, 0, MAX_ELEMENTS) * elementSize(type) };
}

export class WindowMemory {
  readonly data: TypedArray;
  /** `undefined` if this rank's part is empty. */
  private readonly region: LocalMemoryRegion | undefined;

  constructor(
    private readonly rma: RmaNetwork,
    memory: Source,
  ) {
    const { zone } = rma;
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
    rma.openWindows++;
  }

  get descriptor(): WindowDescriptor {
    const { address, length, key } = this.region?.remote() ?? NO_MEMORY;
    const { host, port, token } = this.rma.listener;
    const door = { host, port, ticket: token };
    return { type: typeOf(this.data), door, memory: { address, length, key } };
  }

  /** Validates another rank's descriptor. */
  targetOf(descriptor: unknown, worldRank: number): Target {
    const { type, door, memory } = (descriptor ?? {}) as Partial<WindowDescriptor>;
    if (type === undefined || door === undefined || memory === undefined) {
      throw protocolViolation(`Rank ${worldRank} described its window wrongly`);
    }
    if (!isCompatible(type, this.data)) {
      const types = `${nameOf(type)} where this rank has ${nameOf(typeOf(this.data))}`;
      throw new DatError('DAT_INVALID_PARAMETER', `Rank ${worldRank} made its window of ${types}`);
    }
    const listener = { host: door.host, port: door.port, token: door.ticket };
    return { worldRank, listener, memory: RemoteSegment.from(memory) };
  }

  /** Returns the segment for an array that lies inside this memory, and otherwise `undefined`. */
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

  /**
   * Closes the region once the sends and receives that use its memory have settled, since closing
   * an allocated region wipes it.
   */
  close(peers: Iterable<Peer>): void {
    const users = [...peers].flatMap((peer) => peer.callsUsing(this.data.buffer));
    const free = (): void => {
      this.region?.close();
      this.rma.windowFreed();
    };
    if (users.length === 0) free();
    else void Promise.allSettled(users).then(free);
  }
}
