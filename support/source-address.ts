import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { isIPv4 } from 'node:net';
import { canonical } from './ip.js';

/** Any port would do: routing ignores it. */
const DISCARD_PORT = 9;

/**
 * Returns the routing table's source address for a peer, and rejects if there is no route.
 * Connecting a UDP socket sends nothing.
 */
export async function sourceAddressFor(peer: string): Promise<string> {
  const ipv4 = isIPv4(canonical(peer));
  const probe = createSocket(ipv4 ? 'udp4' : 'udp6');
  try {
    // A cluster worker would otherwise share one socket with the other workers.
    probe.bind({ exclusive: true }, () =>
      probe.connect(DISCARD_PORT, ipv4 ? canonical(peer) : peer),
    );
    await once(probe, 'connect');
    return probe.address().address;
  } finally {
    probe.close();
  }
}
