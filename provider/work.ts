/** The part of the provider contract that describes memory, and work on it. */

/** Privileges as bits. Every region can be read locally. */
export const Access = {
  localWrite: 1,
  remoteWrite: 2,
  remoteRead: 4,
  remoteAtomic: 8,
} as const;

/** A range of this process's memory. */
export interface Memory {
  readonly address: number;
  readonly length: number;
  /**
   * A view of the range. Node can detach a user's ArrayBuffer, which empties this view and may free
   * the range: software that uses `address` must first check that `bytes.length` is not 0.
   */
  readonly bytes: Uint8Array;
}

/** Memory from `Device.allocate`. The same object is passed to `register`, maybe more than once. */
export interface Allocation extends Memory {
  /** Frees the memory, but leaves its addresses mapped, since a view of it may live on. */
  release(): void;
}

/** @internal Whether the memory is a device's own, and so cannot be detached. */
export const isAllocation = (memory: Memory): memory is Allocation => 'release' in memory;

/** @internal Memory from `Device.allocatePrivate`. `release` lets its addresses be reused. */
export interface PrivateAllocation extends Allocation {
  /** Zeroes a range, and frees its whole pages. No hardware may have the range registered. */
  discard(offset: number, length: number): void;
}

/**
 * A memory region: an `ibv_mr`. Its keys are signed 32-bit words, like those of a `WorkRequest`.
 */
export interface Registration {
  readonly memory: Memory;
  /** The address by which local work names the first byte. */
  readonly localAddress: number;
  readonly localKey: number;
  /** The address by which a peer names the first byte. */
  readonly remoteAddress: number;
  readonly remoteKey: number;
  /** Once this returns, no peer can reach the memory through this registration. */
  close(): void;
}

/** A memory window: an `ibv_mw`. A `'bind'` request binds and unbinds it. */
export interface Window {
  /** Revokes the key at once, whatever became of the queue pair that bound it. */
  close(): void;
}

/** Where a datagram goes: an address handle, `ibv_ah`, with a queue pair number and a qkey. */
export interface Destination {
  /**
   * Called once no request uses the destination, possibly from inside the last one's completion.
   */
  close(): void;
}

/** A range inside a registration: an `ibv_sge`. */
export interface Span {
  readonly registration: Registration;
  readonly offset: number;
  readonly length: number;
  /** `registration.localAddress + offset`. */
  readonly address: number;
  /**
   * Identifies a span of the DAT layer's, for a cache that must not keep its memory alive.
   * @internal
   */
  readonly serial: number;
}

export type Operation =
  'send' | 'receive' | 'write' | 'read' | 'fetch-add' | 'compare-swap' | 'bind';

/** The bits of `WorkRequest.flags`. */
export const WorkFlag = {
  /** Start only when earlier reads and atomics have completed. */
  fence: 1,
  /** Mark the peer's receive as solicited. */
  solicited: 2,
  /** A write or a datagram that also delivers `immediate` through one of the peer's receives. */
  immediate: 4,
  /** A send that also invalidates the peer's `remoteKey`. */
  invalidate: 8,
} as const;

/**
 * One operation: an `ibv_send_wr` or an `ibv_recv_wr`. The object stays unchanged until the
 * operation completes or its queue pair is closed, so a provider may keep it instead of copying it.
 * After that it is reused.
 *
 * Keys, immediate data and the halves of the remote address are signed 32-bit words, which V8 never
 * boxes. Fields that an operation does not use hold stale values.
 */
export interface WorkRequest {
  /**
   * Its slot in its queue: from 0 to one less than the largest depth that the queue has had.
   */
  readonly id: number;
  readonly operation: Operation;
  readonly flags: number;
  /**
   * The scatter/gather list. Only the first `spanCount` entries, possibly 0, are valid, and none of
   * those is empty.
   */
  readonly spans: readonly Span[];
  readonly spanCount: number;
  /**
   * `spans[0]`, which saves the hot path an array access.
   * @internal
   */
  readonly firstSpan: Span;
  /** The sum of the spans' lengths. */
  readonly length: number;

  readonly remoteAddressHigh: number;
  readonly remoteAddressLow: number;
  /**
   * The rkey. For a bind it is an output: the provider stores the new key before `postRequest`
   * returns.
   */
  remoteKey: number;
  readonly immediate: number;

  /**
   * The value that an atomic adds, or swaps in if the old value equals `compare`. Atomics act on 8
   * aligned bytes, as a number in the target's byte order, and put the old value in the one span.
   */
  readonly operand: bigint;
  readonly compare: bigint;

  /**
   * The window of a bind. A bind opens the one span to the peer with the `Access` bits in `access`,
   * at the registration's remote addresses, and revokes the window's old key. With no span it only
   * revokes the key.
   */
  readonly window: Window | undefined;
  readonly access: number;

  /** The address handle, QP number and qkey of a datagram send. */
  readonly destination: Destination | undefined;
}

/** @internal What names a range of the peer's memory. */
export type RemoteRange = Pick<
  WorkRequest,
  'remoteAddressHigh' | 'remoteAddressLow' | 'remoteKey' | 'length'
>;
