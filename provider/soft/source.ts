/** Which of this host's addresses a connection starts from. */
import { BlockList, isIPv4 } from 'node:net';
import type { DeviceOptions } from '../contract.js';

const loopback = new BlockList();
loopback.addSubnet('127.0.0.0', 8);
loopback.addAddress('::1', 'ipv6');

const isLoopback = (address: string): boolean =>
  loopback.check(address, isIPv4(address) ? 'ipv4' : 'ipv6');

/** The address that the adapter was given, if that suits the peer. Otherwise the kernel chooses. */
export function defaultSource({ address }: DeviceOptions, peer: string): string | undefined {
  if (address === undefined || isIPv4(address) !== isIPv4(peer)) return undefined;
  return isLoopback(address) === isLoopback(peer) ? address : undefined;
}
