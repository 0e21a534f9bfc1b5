/**
 * A direct-mapped cache of datagram senders, so that receiving from a known one allocates nothing.
 */
import type { DatagramPeer } from './datagrams.js';

/** The size of the cache. It is fixed, since any number of senders can reach a UD queue pair. */
const SLOTS = 256;
const KEY_WORDS = 6;

export class SenderCache {
  /**
   * The sender's identity, such as its address and queue pair. Set every word, then call `find`.
   */
  readonly key = new Int32Array(KEY_WORDS);
  private readonly keys = new Int32Array(SLOTS * KEY_WORDS);
  private readonly peers = new Array<DatagramPeer | undefined>(SLOTS).fill(undefined);
  private slot = 0;

  find(): DatagramPeer | undefined {
    const { key, keys } = this;
    let hash = 0;
    for (let index = 0; index < KEY_WORDS; index++) hash = Math.imul(hash ^ key[index], 0x9e3779b1);
    const slot = (this.slot = hash >>> 24);
    for (let index = 0; index < KEY_WORDS; index++) {
      if (keys[slot * KEY_WORDS + index] !== key[index]) return undefined;
    }
    return this.peers[slot];
  }

  /** Caches the sender that `find` has just missed, evicting whichever had its slot. */
  add(peer: DatagramPeer): DatagramPeer {
    this.keys.set(this.key, this.slot * KEY_WORDS);
    return (this.peers[this.slot] = Object.freeze(peer));
  }
}
