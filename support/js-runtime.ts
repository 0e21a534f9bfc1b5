/** Which runtime this is. Bun and Deno both pose as Node, and differ from it in a few places. */

export const isBun = 'bun' in process.versions;
export const isDeno = 'deno' in process.versions;
