/** The parameters of a test, and their limits. */
import { CommandError } from '../terminal.js';

/** The handshake carries indexes into `TESTS` and `STYLES`, so add only at their ends. */
export const TESTS = [
  'send-lat',
  'write-lat',
  'read-lat',
  'send-rate',
  'send-bw',
  'write-bw',
  'read-bw',
  'atomic-lat',
  'atomic-rate',
] as const;
export const STYLES = ['poll', 'stream', 'promise'] as const;
export const ATOMICS = ['fetch-add', 'compare-swap'] as const;

export type Test = (typeof TESTS)[number];
export type Style = (typeof STYLES)[number];
export type Atomic = (typeof ATOMICS)[number];
export type Operation = 'send' | 'write' | 'read' | 'atomic';

export interface Plan {
  readonly test: Test;
  readonly style: Style;
  readonly size: number;
  /** The operations in flight on each endpoint, if not the test's default. */
  readonly depth?: number;
  /** The endpoints for each direction; 1 by default. */
  readonly endpoints?: number;
  readonly bidirectional?: boolean;
  /** The operation of an atomic test; `'fetch-add'` by default. */
  readonly atomic?: Atomic;
}

/**
 * The largest message, in bytes, and the most for one message on every endpoint together. Each end
 * registers twice as much.
 */
export const MAX_SIZE = 2 ** 28;
export const MAX_DEPTH = 16_384;
export const MAX_ENDPOINTS = 256;
/** The most operations in flight on all endpoints together. */
const MAX_TOTAL_DEPTH = 2 ** 19;
export const ATOMIC_SIZE = 8;

export const isLatency = (test: Test): boolean => test.endsWith('-lat');
export const isAtomic = (test: Test): boolean => test.startsWith('atomic');
export const defaultSize = (test: Test): number => (test.endsWith('-bw') ? 65536 : 8);

/** Returns a literal and not a slice of the name, since V8 compares literals by identity. */
export function operationOf(test: Test): Operation {
  if (isAtomic(test)) return 'atomic';
  return test.startsWith('send') ? 'send' : test.startsWith('write') ? 'write' : 'read';
}

/** For bandwidth it is 128, as in perftest. A latency test's depth only sizes its queues. */
export const defaultDepth = (test: Test): number =>
  isLatency(test) ? 64 : test === 'send-rate' ? 1024 : 128;
export const depthOf = ({ test, depth }: Plan): number => depth ?? defaultDepth(test);

/** The number of endpoints that carry the test's operations, in both directions. */
export const flowCount = ({ endpoints = 1, bidirectional }: Plan): number =>
  bidirectional ? 2 * endpoints : endpoints;

/** Throws if a plan, the user's or a peer's, makes no sense or is past a limit. */
export function checkPlan(plan: Plan): void {
  const { test, size, depth, endpoints = 1 } = plan;
  const flows = flowCount(plan);
  checkRange('the size', size, MAX_SIZE);
  checkRange('the depth', depthOf(plan), MAX_DEPTH);
  checkRange('the number of endpoints', endpoints, MAX_ENDPOINTS);
  if (isLatency(test) && (flows > 1 || depth !== undefined)) {
    throw new CommandError(`${test} times one operation at a time, so it takes no -b, -q or -t`);
  }
  if (isAtomic(test) && size !== ATOMIC_SIZE) {
    throw new CommandError(
      `an atomic operation has ${ATOMIC_SIZE} bytes, so it takes no other size`,
    );
  }
  if (!isAtomic(test) && plan.atomic !== undefined) {
    throw new CommandError(`-A is for the atomic tests, not for ${test}`);
  }
  checkRange(`the size on ${flows} endpoints`, size, Math.floor(MAX_SIZE / flows));
  checkRange(`the depth on ${flows} endpoints`, depthOf(plan), Math.floor(MAX_TOTAL_DEPTH / flows));
}

function checkRange(what: string, value: number, max: number): void {
  if (value >= 1 && value <= max) return;
  throw new CommandError(`${what} must be from 1 to ${max}, not ${value}`);
}
