/** Which of this host's addresses a connection starts from. */
import { isIPv4 } from 'node:net';
import { isLoopback } from '../../support/ip.js';
import type { DeviceOptions } from '../contract.js';

/** The address that the adapter was given, if that suits the peer. Otherwise the kernel chooses. */
export function defaultSource({ address }: DeviceOptions, peer: string): string | undefined {
  if (address === undefined || isIPv4(address) !== isIPv4(peer)) return undefined;
  return isLoopback(address) === isLoopback(peer) ? address : undefined;
}
