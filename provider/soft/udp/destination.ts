import { isIP } from 'node:net';
import { encodeSocketAddress } from '../../../ffi/libc/socket-address.js';
import type { Scratch } from '../../../ffi/memory/memory.js';
import { DatError } from '../../../support/errors.js';
import { type DatagramPeer, MULTICAST_QUEUE_PAIR } from '../../datagrams.js';
import type { Destination } from '../../work.js';
import { MULTICAST_PORT } from './wire.js';

/** An address handle (`ibv_ah`), with the remote queue pair's number and qkey. */
export class SoftDestination implements Destination {
  /** A `struct sockaddr`. */
  readonly name: Scratch;
  readonly qkey: number;

  constructor({ address, queuePair, qkey }: DatagramPeer) {
    const port = queuePair === MULTICAST_QUEUE_PAIR ? MULTICAST_PORT : queuePair;
    if (isIP(address) === 0 || port < 1 || port > 65535) {
      const message = 'On soft, a peer has an IP address, and its queuePair is a UDP port';
      throw new DatError('DAT_INVALID_ADDRESS', message);
    }
    this.name = encodeSocketAddress({ address, port });
    this.qkey = qkey;
  }

  close(): void {
    // The garbage collector frees `name`.
  }
}
