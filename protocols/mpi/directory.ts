/** Exchanges the job's secret and the ranks' addresses through the launcher's key-value store. */
import { randomBytes } from 'node:crypto';
import { isIP } from 'node:net';
import { hostname } from 'node:os';
import { DatError, type SocketAddress } from '../../dat/index.js';
import { isLoopback } from '../../support/ip.js';
import { protocolViolation } from './errors.js';
import { VERSION } from './format.js';
import type { PmiClient } from './pmi/client.js';

const SECRET_KEY = 'udapl-secret';
const SECRET_SIZE = 32;

const keyOf = (rank: number): string => `udapl-rank-${rank}`;

/**
 * Returns `VERSION ADDRESS PORT HOSTNAME`. The host name lets a reader detect a loopback address
 * that belongs to another host.
 */
export function formatAddress({ address, port }: SocketAddress, host = hostname()): string {
  return [VERSION, address, port, host].join(' ');
}

export function parseAddress(text: string): SocketAddress {
  const [, version, address = '', port, host] = /^(\d+) (\S+) (\d{1,5}) (.*)$/s.exec(text) ?? [];
  if (version !== `${VERSION}` || isIP(address) === 0 || +port < 1 || +port > 65535) {
    throw protocolViolation(
      'its address cannot be read; do all ranks run the same version of udapl?',
    );
  }
  if (isLoopback(address) && host !== hostname()) {
    throw new DatError(
      'DAT_INVALID_ADDRESS',
      `it listens on loopback on another host, ${host}; give init() an address that other ` +
        'hosts can reach, or an RDMA adapter',
    );
  }
  return { address, port: Number(port) };
}

export class Directory {
  private readonly entries: string[] = [];

  constructor(
    private readonly pmi: PmiClient,
    private readonly rank: number,
    private readonly size: number,
  ) {}

  /** Returns the random secret that rank 0 makes. Every rank must call this, and then `publish`. */
  async agreeOnSecret(): Promise<string> {
    if (this.rank === 0) await this.pmi.put(SECRET_KEY, randomBytes(SECRET_SIZE).toString('hex'));
    await this.pmi.barrier();
    return this.pmi.get(SECRET_KEY);
  }

  async publish(own: SocketAddress): Promise<void> {
    await this.pmi.put(keyOf(this.rank), formatAddress(own));
    await this.pmi.barrier();
    for (let rank = 0; rank < this.size; rank++) this.entries.push(await this.pmi.get(keyOf(rank)));
  }

  /** It does not wait, so that `progress()` alone can make a connection. */
  addressOf(rank: number): SocketAddress {
    return parseAddress(this.entries[rank]);
  }

  isOnThisHost(rank: number): boolean {
    return this.entries[rank].endsWith(` ${hostname()}`);
  }
}
