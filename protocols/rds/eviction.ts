/** Which connection makes way for a new one at `maxConnections`. */
import type { Peer } from './address.js';
import type { Connection } from './connection.js';

/** What forgetting a connection costs, from the least to the most. */
const Harm = { none: 0, handshake: 1, idleLink: 2, deadPeersMessages: 3, messages: 4 } as const;

/** `isCrowding` means that its address has at least two connections more than the newcomer's. */
function harmOf(connection: Connection, isCrowding: boolean): number | undefined {
  const { link, outbox } = connection;
  if (!outbox.servesSockets) {
    if (link === undefined) return Harm.none;
    if (!isCrowding) return undefined;
    return link.isUp ? Harm.idleLink : Harm.handshake;
  }
  if (outbox.servesUnboundedSockets) return undefined;
  if (connection.isUnreachable) return Harm.deadPeersMessages;
  return isCrowding ? Harm.messages : undefined;
}

/** Among those that cost the least, returns the oldest of the address that has the most. */
export function chooseEviction(
  connections: Iterable<Connection>,
  newcomer: Peer,
  countOf: (peer: Peer) => number,
): Connection | undefined {
  const fairCount = countOf(newcomer) + 1;
  let chosen: Connection | undefined;
  let leastHarm = Infinity;
  let mostCount = 0;
  for (const connection of connections) {
    const count = countOf(connection.peer);
    const harm = harmOf(connection, count > fairCount);
    if (harm === Harm.none) return connection;
    if (harm === undefined || harm > leastHarm) continue;
    if (harm === leastHarm && count <= mostCount) continue;
    [chosen, leastHarm, mostCount] = [connection, harm, count];
  }
  return chosen;
}
