/** Chooses the connection to evict when a host at `maxConnections` needs a new one. */
import type { Peer } from './address.js';
import type { Connection } from './connection.js';

/** What an eviction loses, from the least to the most. */
const Cost = { none: 0, handshake: 1, idleLink: 2, deadPeersMessages: 3, messages: 4 } as const;

/**
 * Returns the `Cost` of evicting a connection, or `undefined` if it must stay. `isCrowding` means
 * that its peer's address has at least two connections more than the new peer's address.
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
 * Returns the connection that costs least to evict, if any may be evicted. Ties go to the address
 * with the most connections (`countOf`), then to the oldest connection.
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
