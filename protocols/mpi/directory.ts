/**
 * What the ranks learn of each other through the launcher, in two exchanges: the hosts and the job's
 * secret, and then the listeners' addresses. After that every lookup is synchronous.
 */
import { randomBytes } from 'node:crypto';
import { isIP } from 'node:net';
import { DatError, type SocketAddress } from '../../dat/index.js';
import { isLoopback } from '../../support/ip.js';
import { protocolViolation } from './errors.js';
import { VERSION } from './format.js';
import {
  ADDRESS_ADVICE,
  addressTowards,
  chooseHubAddress,
  hostIdentity,
  outwardAddresses,
} from './launch/hosts.js';
import type { Launcher } from './launch/launcher.js';

const SECRET_SIZE = 32;

const unreadable = (what: string): DatError =>
  protocolViolation(`${what} cannot be read; do all ranks run the same version of udapl?`);

const noRoute = (problem: string): DatError =>
  new DatError('DAT_INVALID_ADDRESS', `The job spans hosts, but ${problem}; ${ADDRESS_ADVICE}`);

/** Numbers the distinct values in order of first appearance. */
function numbered(values: readonly string[]): { distinct: string[]; indexes: number[] } {
  const indexOf = new Map<string, number>();
  for (const value of values) if (!indexOf.has(value)) indexOf.set(value, indexOf.size);
  return { distinct: [...indexOf.keys()], indexes: values.map((v) => indexOf.get(v) as number) };
}

/** Parses `VERSION HOST ADDRESS...`. */
function parseHost(text: string, rank: number): { host: string; addresses: string[] } {
  const [version, host = '', ...addresses] = text.split(' ');
  if (version === `${VERSION}` && host !== '' && addresses.every(isIP)) return { host, addresses };
  throw unreadable(`The host of rank ${rank}`);
}

/** Parses `ADDRESS PORT`. */
function parseAddress(text: string, rank: number): SocketAddress {
  const [, address = '', port] = /^(\S+) (\d{1,5})$/.exec(text) ?? [];
  if (isIP(address) !== 0 && +port >= 1 && +port <= 65535) return { address, port: Number(port) };
  throw unreadable(`The address of rank ${rank}`);
}

export class Directory {
  /** The random token that rank 0 has made for the job's connections. */
  secret = '';
  /** By rank, the number of its host. Hosts are numbered in the order of their first ranks. */
  private hosts: number[] = [];
  /** If the job spans hosts, the address of rank 0's host towards which the others choose theirs. */
  private hub: string | undefined = undefined;
  private addresses: string[] = [];
  /** By rank, `INDEX:PORT`, with an index into `addresses`. */
  private listeners: string[] = [];

  constructor(private readonly launcher: Launcher) {}

  get spansHosts(): boolean {
    return this.hosts.some((host) => host !== 0);
  }

  /** Every rank must call this, and then `publish`. `fixed` is an address that is not ours to choose. */
  async meet(fixed?: string): Promise<void> {
    const own = [VERSION, hostIdentity(), ...(fixed === undefined ? outwardAddresses() : [fixed])];
    const summary = await this.launcher.exchange(own.join(' '), (all) => this.survey(all, fixed));
    const [version, secret, hub = '', ...hosts] = summary.split(' ');
    const isWhole = hosts.length === this.launcher.size && (hub === '-' || isIP(hub) !== 0);
    if (version !== `${VERSION}` || !isWhole) throw unreadable('The list of hosts');
    this.secret = secret;
    this.hub = hub === '-' ? undefined : hub;
    this.hosts = hosts.map(Number);
  }

  /** The address at which this rank should listen, in a job that spans hosts. */
  async chooseAddress(): Promise<string> {
    const { hub } = this;
    if (hub === undefined) throw noRoute('the host of rank 0 has no route to the others');
    const address = this.isOnThisHost(0) ? hub : await addressTowards(hub);
    if (address !== undefined) return address;
    throw noRoute(`this host has no route to rank 0 at ${hub}`);
  }

  async publish({ address, port }: SocketAddress): Promise<void> {
    if (isLoopback(address) && this.spansHosts) {
      throw new DatError(
        'DAT_INVALID_ADDRESS',
        `The job spans hosts, but this rank was given the loopback address ${address}; give it ` +
          'one that the other hosts can reach, or none',
      );
    }
    const table = await this.launcher.exchange(`${address} ${port}`, (texts) => {
      const all = texts.map(parseAddress);
      const { distinct, indexes } = numbered(all.map((each) => each.address));
      const listeners = all.map((each, rank) => `${indexes[rank]}:${each.port}`);
      return [distinct.join(), ...listeners].join(' ');
    });
    const [addresses, ...listeners] = table.split(' ');
    if (listeners.length !== this.launcher.size) throw unreadable('The list of addresses');
    this.addresses = addresses.split(',');
    this.listeners = listeners;
  }

  /**
   * In a job that spans hosts, has the first rank of each host `probe` that of the next, in a ring, so
   * that every host is tried in both directions. Resolves when all have succeeded.
   */
  async checkRoutes(probe: (rank: number) => Promise<void>): Promise<void> {
    if (!this.spansHosts) return;
    const { hosts, launcher } = this;
    const own = hosts[launcher.rank];
    if (hosts.indexOf(own) === launcher.rank) await probe(Math.max(hosts.indexOf(own + 1), 0));
    await launcher.barrier();
  }

  /** It does not wait, so that `progress()` alone can make a connection. */
  addressOf(rank: number): SocketAddress {
    const [index, port] = this.listeners[rank].split(':');
    return parseAddress(`${this.addresses[Number(index)]} ${port}`, rank);
  }

  isOnThisHost(rank: number): boolean {
    return this.hosts[rank] === this.hosts[this.launcher.rank];
  }

  /** Rank 0's part of `meet`. Returns `VERSION SECRET HUB HOST...`. */
  private async survey(texts: string[], fixed: string | undefined): Promise<string> {
    const ranks = texts.map(parseHost);
    const { indexes } = numbered(ranks.map(({ host }) => host));
    const others = new Map(ranks.map(({ addresses }, rank) => [indexes[rank], addresses]));
    others.delete(0);
    let hub = fixed ?? this.launcher.reachedAt;
    if (others.size > 0) hub ??= await chooseHubAddress([...others.values()]);
    return [VERSION, randomBytes(SECRET_SIZE).toString('hex'), hub ?? '-', ...indexes].join(' ');
  }
}
