/**
 * Serial number arithmetic (RFC 1982): how far `counter` is ahead of `other`, when both wrap at 32
 * bits. It is negative if behind.
 */
export function serialDiff(counter: number, other: number): number {
  return (counter - other) | 0;
}
