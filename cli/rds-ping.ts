/** `udapl rds-ping`: times the answers of a host's RDS, the kernel's or ours, from port 0. */
import { createSocket as createUdpSocket } from 'node:dgram';
import { lookup } from 'node:dns/promises';
import { once } from 'node:events';
import { isIP, isIPv6 } from 'node:net';
import { performance } from 'node:perf_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { Command } from 'commander';
import { DatError } from '../dat/index.js';
import { checkAddress, standardServicePort } from '../protocols/rds/address.js';
import { createSocket, info, type FullAddress, type Socket } from '../protocols/rds/index.js';
import { isLoopback } from '../support/ip.js';
import { CommandError, integerBetween, printable, printJson } from './terminal.js';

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

const HOUR = 3_600_000;

export function rdsPingCommand(): Command {
  return new Command('rds-ping')
    .description("time the answers of a host's RDS, the kernel's or udapl's")
    .argument('<host>', 'its IP address or name')
    .option('-c, --count <n>', 'how many pings', integerBetween(1, 1_000_000), 5)
    .option('-i, --interval <ms>', 'the pause between them', integerBetween(0, HOUR), 1000)
    .option('-W, --timeout <ms>', 'how long to wait for each', integerBetween(1, HOUR), 5000)
    .option('-Q, --type-of-service <n>', 'as in an IP header', integerBetween(0, 255), 0)
    .option('-I, --source <address>', 'the local address (default: by the route to the host)')
    .option('--adapter <name>', 'the adapter (default: the one that owns the local address)')
    .option('--service-port <n>', "the host's service port", integerBetween(1, 65535))
    .option('--local-service-port <n>', 'ours; 0 picks a free one', integerBetween(0, 65535))
    .option('--json', 'print the result as JSON')
    .action(run);
}

async function run(host: string, options: Options): Promise<void> {
  const address = checkAddress(await resolve(host, options.source));
  const target = {
    address,
    port: 0,
    servicePort: options.servicePort ?? standardServicePort(address),
  };
  const say = (line: string): void => {
    if (!options.json) console.log(printable(line));
  };
  // It keeps the connection open from one ping to the next.
  const anchor = await bindFor(target, options);
  const source = anchor.address();
  const roundTripMicros: (number | null)[] = [];
  let problem;
  try {
    for (let number = 1; number <= options.count; number++) {
      if (number > 1 && options.interval > 0) await sleep(options.interval);
      const micros = await ping(source, target, options);
      roundTripMicros.push(micros);
      say(`${number}: ${micros === null ? 'no answer' : `${micros} µs`}`);
    }
    problem = info().connections.find(({ state }) => state !== 'connected')?.lastError;
  } finally {
    anchor.close();
  }
  const answered = roundTripMicros.filter((micros) => micros !== null).length;
  say(`${address} answered ${answered} of ${options.count} pings from ${source.address}`);
  if (options.json) printJson({ address, source: source.address, answered, roundTripMicros });
  if (answered > 0) return;
  const wait = `No answer came within ${options.timeout} ms`;
  throw new CommandError(problem === undefined ? wait : `${wait}. ${problem}`);
}

async function resolve(host: string, source: string | undefined): Promise<string> {
  if (isIP(host) !== 0) return host;
  const found = await lookup(host, { all: true, family: isIP(source ?? '') }).catch(() => []);
  const best = found.find(({ family }) => family === 4) ?? found.at(0);
  if (best === undefined) throw new CommandError(`${JSON.stringify(host)} has no address`);
  return best.address;
}

/** Connecting a UDP socket asks the routing table, and sends nothing. */
async function sourceFor({ address, servicePort }: FullAddress): Promise<string> {
  const probe = createUdpSocket(isIPv6(address) ? 'udp6' : 'udp4');
  try {
    probe.connect(servicePort, address);
    await once(probe, 'connect');
    return probe.address().address;
  } catch {
    throw new CommandError(`There is no route to ${address}; name a local address with --source`);
  } finally {
    probe.close();
  }
}

/**
 * Linux knows a peer by its address alone, so a second RDS here would take over the link of the
 * first. A free service port is therefore the default only for a target on this host.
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

/** Each has a socket of its own, so that a late answer is not taken for the next. */
async function ping(
  { address, servicePort }: FullAddress,
  target: FullAddress,
  { typeOfService, timeout }: Options,
): Promise<number | null> {
  const socket = createSocket({ servicePort, typeOfService });
  try {
    await socket.bind({ address });
    const answer = socket.receive({ timeout });
    const start = performance.now();
    socket.trySend('', target);
    await answer;
    return Math.round((performance.now() - start) * 1000);
  } catch (error) {
    if (error instanceof DatError && error.code === 'DAT_TIMEOUT_EXPIRED') return null;
    throw error;
  } finally {
    socket.close();
  }
}
