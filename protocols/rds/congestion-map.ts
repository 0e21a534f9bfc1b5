export const MAP_SIZE = 8192;

const CLEAR = Buffer.alloc(MAP_SIZE);

/** A bit for each port of an address, set while its socket has too much unread. */
export class CongestionMap {
  /** There are none while no port is congested. They are replaced, never changed. */
  private bits: Uint8Array | undefined = undefined;

  /** The map as it travels. It stays as it is, whatever happens to the ports afterwards. */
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
