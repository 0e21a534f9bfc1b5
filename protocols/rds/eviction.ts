/** Which connection is evicted for a new one at `maxConnections`. */
import type { Peer } from './address.js';
import type { Connection } from './connection.js';

/** What an eviction loses, from the least to the most. */
const Cost = { none: 0, handshake: 1, idleLink: 2, deadPeersMessages: 3, messages: 4 } as const;

/**
 * Returns `undefined` if the connection must stay. `isCrowding` means that its peer's address has
 * at least two connections more than the newcomer's.
 */
function evictionCost(connection: Connection, isCrowding: boolean): number | undefined {
  const { link, sendQueue } = connection;
  if (!sendQueue.servesSockets) {
    if (link === undefined) return Cost.none;
    if (!isCrowding) return undefined;
    return link.isUp ? Cost.idleLink : Cost.handshake;
  }
  if (sendQueue.servesUnboundedSockets) return undefined;
  if (connection.isUnreachable) return Cost.deadPeersMessages;
  return isCrowding ? Cost.messages : undefined;
}

/**
 * Returns the cheapest connection. Ties go to the address with the most connections, then to the
 * oldest.
 */
export function chooseEviction(
  connections: Iterable<Connection>,
  newcomer: Peer,
  countOf: (peer: Peer) => number,
): Connection | undefined {
  const fairCount = countOf(newcomer) + 1;
  let chosen: Connection | undefined;
  let leastCost = Infinity;
  let highestCount = 0;
  for (const connection of connections) {
    const count = countOf(connection.peer);
    const cost = evictionCost(connection, count > fairCount);
    if (cost === Cost.none) return connection;
    if (cost === undefined || cost > leastCost) continue;
    if (cost === leastCost && count <= highestCount) continue;
    chosen = connection;
    leastCost = cost;
    highestCount = count;
  }
  return chosen;
}
