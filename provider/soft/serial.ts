/** How far one 32-bit counter is ahead of another, when both wrap. */
export function lead(counter: number, other: number): number {
  return (counter - other) | 0;
}
