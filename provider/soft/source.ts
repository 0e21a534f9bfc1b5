/** Source address selection for outgoing connections. */
import { isIPv4 } from 'node:net';
import { isLoopback } from '../../support/ip.js';
import type { DeviceOptions } from '../contract.js';

/**
 * Returns the adapter's address if it has the peer's family, and both or neither are loopback. With
 * `undefined` the kernel chooses.
 */
export function defaultSource({ address }: DeviceOptions, peer: string): string | undefined {
  if (address === undefined || isIPv4(address) !== isIPv4(peer)) return undefined;
  return isLoopback(address) === isLoopback(peer) ? address : undefined;
}
