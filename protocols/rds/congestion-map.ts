export const MAP_SIZE = 8192;

const CLEAR = Buffer.alloc(MAP_SIZE);

/**
 * Linux's `rds_cong_map`: a bit for each port of an address, set while that port's socket has too
 * many unread bytes. Port `p` is bit `p % 8` of byte `p / 8`.
 */
export class CongestionMap {
  /** `undefined` while no port is congested. An update replaces the array, and never writes to it. */
  private bits: Uint8Array | undefined = undefined;

  /** The wire form. Later updates do not change it, so it can be sent over several frames. */
  get bytes(): Uint8Array {
    return this.bits ?? CLEAR;
  }

  has(port: number): boolean {
    return this.bits !== undefined && (this.bits[port >> 3] & (1 << (port & 7))) !== 0;
  }

  set(port: number, congested: boolean): void {
    const bits = new Uint8Array(this.bytes);
    if (congested) bits[port >> 3] |= 1 << (port & 7);
    else bits[port >> 3] &= ~(1 << (port & 7));
    this.replace(bits);
  }

  replace(bits: Uint8Array): void {
    this.bits = CLEAR.equals(bits) ? undefined : bits;
  }
}
