/**
 * `udapl perf`: latency, message rate and bandwidth between two processes, as perftest measures
 * them.
 */
import { execFileSync } from 'node:child_process';
import { Argument, Command, Option } from 'commander';
import { type InterfaceAdapter, openAdapter } from '../dat/index.js';
import { describePeer } from '../support/host-names.js';
import { DEFAULT_WARM_UP_MS, measure, type Result } from './perf/client.js';
import { announceToParent, withLocalServer } from './perf/local-server.js';
import { defaultSize, MAX_SIZE, type Style, STYLES, type Test, TESTS } from './perf/plan.js';
import { serve } from './perf/server.js';
import { CommandError, integerBetween, parseCpus, printJson, printTable } from './terminal.js';

interface Options {
  readonly server?: boolean;
  readonly adapter?: string;
  readonly port?: number;
  readonly size?: number;
  readonly iterations?: number;
  readonly warmUp: number;
  readonly style: Style;
  readonly cpus?: readonly [client: number, server: number];
  readonly json?: boolean;
}

const DEFAULT_PORT = 7471;
const MAX_ITERATIONS = 100_000_000;
const MAX_WARM_UP_MS = 600_000;

export function perfCommand(): Command {
  return new Command('perf')
    .description('measure latency, message rate or bandwidth')
    .addArgument(new Argument('<test>', 'what to measure').choices(TESTS))
    .argument('[host]', 'the server; with --server, the address to listen on')
    .option('--server', 'serve one client, which chooses the size, iterations and style')
    .option('--adapter <name>', 'an adapter, as `udapl info` lists them')
    .option('--port <n>', `the server's port (default: ${DEFAULT_PORT})`, integerBetween(0, 65535))
    .option(
      '--size <n>',
      'bytes in a message (default: 8; for bandwidth, 65536)',
      integerBetween(1, MAX_SIZE),
    )
    .option(
      '--iterations <n>',
      "operations to time (default: about a second's worth)",
      integerBetween(1, MAX_ITERATIONS),
    )
    .option(
      '--warm-up <ms>',
      'the longest warm-up',
      integerBetween(1, MAX_WARM_UP_MS),
      DEFAULT_WARM_UP_MS,
    )
    .addOption(
      new Option('--style <style>', 'how completions are taken').choices(STYLES).default('poll'),
    )
    .option('--cpus <a,b>', 'pin the client to processor A and the server to B', parseCpus)
    .option('--json', 'print the result as JSON')
    .addHelpText('after', '\nWith neither a host nor --server, it runs both ends on this machine.')
    .action(async (test: Test, host: string | undefined, options: Options) => {
      if (options.cpus) pin(options.cpus[options.server ? 1 : 0]);
      const adapter = openAdapter(options.adapter);
      try {
        await (options.server ? runServer : runClient)(adapter, test, host, options);
      } finally {
        adapter.close();
      }
    });
}

function pin(cpu: number): void {
  try {
    execFileSync('taskset', ['-a', '-p', '-c', `${cpu}`, `${process.pid}`], { stdio: 'ignore' });
  } catch (error) {
    throw new CommandError(
      (error as NodeJS.ErrnoException).code === 'ENOENT'
        ? '--cpus needs the taskset program; install util-linux'
        : `Processor ${cpu} does not exist, or this process may not run on it`,
    );
  }
}

async function runServer(
  adapter: InterfaceAdapter,
  test: Test,
  host: string | undefined,
  options: Options,
): Promise<void> {
  const listener = adapter.listen({ host, port: options.port ?? DEFAULT_PORT });
  const { address, port } = listener;
  if (!announceToParent({ host: address, port })) {
    console.error(`Listening on ${describePeer(address, port)}`);
  }
  await serve(adapter, listener, test);
}

async function runClient(
  adapter: InterfaceAdapter,
  test: Test,
  host: string | undefined,
  { size = defaultSize(test), style, iterations, warmUp, port, cpus, json, ...options }: Options,
): Promise<void> {
  const run = (server: { host: string; port: number }): Promise<Result> =>
    measure(adapter, server, { test, style, size }, { iterations, warmUp });
  const serverArguments = [
    test,
    `--adapter=${options.adapter ?? adapter.name}`,
    `--port=${port ?? 0}`,
    ...(cpus ? [`--cpus=${cpus.join()}`] : []),
  ];
  const result = await (host === undefined
    ? withLocalServer(serverArguments, run)
    : run({ host, port: port ?? DEFAULT_PORT }));
  if (json) printJson(result);
  else print(result);
}

function print(result: Result): void {
  const figure = (value: number | undefined, digits: number): string | undefined =>
    value?.toLocaleString('en', { minimumFractionDigits: digits, maximumFractionDigits: digits });
  const columns = Object.entries({
    Test: result.test,
    Adapter: result.adapter,
    Link: result.link,
    Style: result.style,
    Bytes: figure(result.size, 0),
    Iterations: figure(result.iterations, 0),
    'p50 µs': figure(result.p50Micros, 2),
    'p99 µs': figure(result.p99Micros, 2),
    'Messages/s': figure(result.messagesPerSecond, 0),
    'MiB/s': figure(result.mebibytesPerSecond, 1),
  }).filter((column): column is [string, string] => column[1] !== undefined);
  printTable(
    columns.map(([name]) => name),
    [columns.map(([, value]) => value)],
  );
}
