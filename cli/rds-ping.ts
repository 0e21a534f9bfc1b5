/** `udapl rds-ping`: times round trips to RDS port 0 of a host, which Linux or udapl answers. */
import { isIP } from 'node:net';
import { Command } from 'commander';
import { DatError } from '../dat/index.js';
import { checkAddress, standardServicePort } from '../protocols/rds/address.js';
import { createSocket, type FullAddress, info, type Socket } from '../protocols/rds/index.js';
import { now, Timer } from '../runtime/timers.js';
import { resolveAddresses } from '../support/host-names.js';
import { isLoopback } from '../support/ip.js';
import { printable } from '../support/printable.js';
import { sourceAddressFor } from '../support/source-address.js';
import { CommandError, integerBetween, printJson } from './terminal.js';

interface Options {
  readonly count: number;
  readonly interval: number;
  readonly timeout: number;
  readonly typeOfService: number;
  readonly source?: string;
  readonly adapter?: string;
  readonly servicePort?: number;
  readonly localServicePort?: number;
  readonly json?: boolean;
}

/** One address of the target host, with a local socket that can reach it. */
interface Candidate {
  readonly target: FullAddress;
  /** Stays bound for the whole run, which keeps the connection open between pings. */
  readonly socket: Socket;
}

const HOUR_MS = 3_600_000;

const sleep = (ms: number): Promise<void> => new Promise((resolve) => Timer.after(ms, resolve));

export function rdsPingCommand(): Command {
  return new Command('rds-ping')
    .description("time the answers of a host's RDS, the kernel's or udapl's")
    .argument('<host>', 'its IP address or name')
    .option('-c, --count <n>', 'how many pings', integerBetween(1, 1_000_000), 5)
    .option('-i, --interval <ms>', 'the pause between them', integerBetween(0, HOUR_MS), 1000)
    .option('-W, --timeout <ms>', 'how long to wait for each', integerBetween(1, HOUR_MS), 5000)
    .option('-Q, --type-of-service <n>', 'as in an IP header', integerBetween(0, 255), 0)
    .option('-I, --source <address>', 'the local address (default: by the route to the host)')
    .option('--adapter <name>', 'the adapter (default: the one that owns the local address)')
    .option('--service-port <n>', "the host's service port", integerBetween(1, 65535))
    .option('--local-service-port <n>', 'ours; 0 picks a free one', integerBetween(0, 65535))
    .option('--json', 'print the result as JSON')
    .action(run);
}

async function run(host: string, options: Options): Promise<void> {
  const report = (line: string): void => {
    if (!options.json) console.log(printable(line));
  };
  const { candidates, problems } = await bindCandidates(
    await resolve(host, options.source),
    options,
  );
  const roundTripMicros: (number | null)[] = [];
  let answering: Candidate | undefined;
  let address, source;
  try {
    for (let number = 1; number <= options.count; number++) {
      if (number > 1 && options.interval > 0) await sleep(options.interval);
      let micros = null;
      for (const candidate of answering === undefined ? candidates : [answering]) {
        micros = await ping(candidate.socket.address(), candidate.target, options);
        if (micros === null) continue;
        answering = candidate;
        break;
      }
      roundTripMicros.push(micros);
      report(`${number}: ${micros === null ? 'no answer' : `${micros} µs`}`);
    }
    const { target, socket } = answering ?? candidates[0];
    address = target.address;
    source = socket.address().address;
    problems.push(...candidates.map(({ target }) => problemOf(target)));
  } finally {
    for (const { socket } of candidates) socket.close();
  }
  const answered = roundTripMicros.filter((micros) => micros !== null).length;
  report(`${address} answered ${answered} of ${options.count} pings from ${source}`);
  if (options.json) printJson({ address, source, answered, roundTripMicros });
  if (answered > 0) return;
  throw new CommandError([`No answer came within ${options.timeout} ms`, ...problems].join('. '));
}

/**
 * Returns the host's addresses, starting with IPv4. With a source, returns only those of its
 * family.
 */
async function resolve(host: string, source: string | undefined): Promise<string[]> {
  if (isIP(host) !== 0) return [host];
  const family = isIP(source ?? '');
  const found = await resolveAddresses(host, source ?? '0.0.0.0').catch(() => []);
  const usable = found.filter((address) => family === 0 || isIP(address) === family);
  if (usable.length === 0) throw new CommandError(`${JSON.stringify(host)} has no address`);
  return usable;
}

/** Binds a socket for each address that can be tried, and returns why the others cannot. */
async function bindCandidates(
  addresses: string[],
  options: Options,
): Promise<{ candidates: Candidate[]; problems: string[] }> {
  const candidates = [];
  const problems = [];
  for (const given of addresses) {
    try {
      const address = checkAddress(given);
      const servicePort = options.servicePort ?? standardServicePort(address);
      const target = { address, port: 0, servicePort };
      candidates.push({ target, socket: await bindFor(target, options) });
    } catch (error) {
      if (addresses.length === 1) throw error;
      problems.push(`${given}: ${(error as Error).message}`);
    }
  }
  if (candidates.length === 0) throw new CommandError(problems.join('. '));
  return { candidates, problems };
}

function problemOf({ address }: FullAddress): string {
  const connection = info().connections.find(
    ({ remote, state }) => remote.address === address && state !== 'connected',
  );
  return `${address}: ${connection?.lastError ?? 'it was silent'}`;
}

function sourceFor({ address }: FullAddress): Promise<string> {
  return sourceAddressFor(address).catch(() => {
    throw new CommandError(`There is no route to ${address}; name a local address with --source`);
  });
}

/**
 * Binds a socket from which to reach `target`. Linux identifies a peer by its IP address alone, so
 * a second RDS instance at our address would take over the first one's connection. Binding the
 * target's service port locally detects that conflict, so a free service port is the default only
 * for a target on this host.
 */
async function bindFor(target: FullAddress, options: Options): Promise<Socket> {
  const address = options.source ?? (await sourceFor(target));
  const isLocal = isLoopback(target.address) || address === target.address;
  const servicePort = options.localServicePort ?? (isLocal ? 0 : target.servicePort);
  const socket = createSocket({ adapter: options.adapter, servicePort });
  await socket.bind({ address }).catch((error: unknown) => {
    if (!(error instanceof DatError) || error.code !== 'DAT_CONN_QUAL_IN_USE') throw error;
    throw new CommandError(`${error.message} (--source, --local-service-port)`);
  });
  return socket;
}

/**
 * Returns the round-trip time in microseconds, or null on a timeout. Each ping has its own socket,
 * so that a late answer is not taken for the next ping's.
 */
async function ping(
  { address, servicePort }: FullAddress,
  target: FullAddress,
  { typeOfService, timeout }: Options,
): Promise<number | null> {
  const socket = createSocket({ servicePort, typeOfService });
  try {
    await socket.bind({ address });
    const answer = socket.receive({ timeout });
    const start = now();
    socket.trySend('', target);
    await answer;
    return Math.round((now() - start) * 1000);
  } catch (error) {
    if (error instanceof DatError && error.code === 'DAT_TIMEOUT_EXPIRED') return null;
    throw error;
  } finally {
    socket.close();
  }
}
