/**
 * A value can take a hundred times more heap than its encoding, and handlers hold values for as long as
 * they like, so no limit on bytes keeps peers from filling the heap. V8 would then end the process.
 */
import { getHeapStatistics } from 'node:v8';
import { DatError } from '../channel/index.js';

/** The most heap that one byte of an encoding can stand for, as in an array of empty Maps. */
const MAX_GROWTH = 100;
const BYTES_PER_CHECK = 1 << 17;
/** V8's limit includes the young generation, which can be this large and holds nothing for long. */
const YOUNG_SIZE = (parseInt(process.versions.node) > 22 ? 192 : 48) * 2 ** 20;
/** V8 gives up once collections leave the old generation 80% full. */
const USABLE_SHARE = 0.7;
/** The limit on a value's objects keeps a long encoding from growing as much as a short one. */
const MAX_VALUE_SHARE = 0.25;

/** Shared by all connections, so that each is checked in proportion to what it sends. */
let uncheckedBytes = 0;

/** Call this before decoding. What it throws must break the connection, which frees its values. */
export function checkHeap(encodingLength: number): void {
  if ((uncheckedBytes += encodingLength) < BYTES_PER_CHECK) return;
  uncheckedBytes = 0;
  const { used_heap_size: used, heap_size_limit: total } = getHeapStatistics();
  const limit = Math.max(total - YOUNG_SIZE, total / 2);
  const growth = Math.min(encodingLength * MAX_GROWTH, limit * MAX_VALUE_SHARE);
  if (used + growth < limit * USABLE_SHARE) return;
  const message = `the heap is nearly full, at ${used} of ${limit} bytes; raise --max-old-space-size`;
  throw new DatError('DAT_INSUFFICIENT_RESOURCES', message);
}
