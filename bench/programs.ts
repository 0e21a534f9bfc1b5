/** Runs the programs that are measured. Each has a time limit, and none outlives its run. */
import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { type AddressInfo, createServer } from 'node:net';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import type { Result } from '../cli/perf/client.js';
import type { Style, Test } from '../cli/perf/plan.js';
import type { Link } from '../dat/index.js';
import type { Settings } from './comparison.js';

const TIMEOUT_MS = 120_000;
const execute = promisify(execFile);

/** V8 enlarges its young generation by tens of megabytes at a time, which would hide the rest. */
export const MEMORY_FLAGS = ['--expose-gc', '--max-semi-space-size=1'];

interface RunOptions {
  readonly env?: NodeJS.ProcessEnv;
  readonly timeout?: number;
  readonly cwd?: string;
}

/** Resolves a path relative to dist/bench/. */
export const pathOf = (relative: string): string =>
  fileURLToPath(new URL(relative, import.meta.url));

function start([program, ...args]: string[], options: RunOptions): ReturnType<typeof execute> {
  return execute(program, args, {
    timeout: TIMEOUT_MS,
    ...options,
    env: { ...process.env, ...options.env },
  });
}

export async function run(command: string[], options: RunOptions = {}): Promise<string> {
  return String((await start(command, options)).stdout);
}

/**
 * Pins a server and a client, starts the client once the server is `ready`, and returns its output.
 */
export async function runPair(
  { cpus }: Settings,
  commands: { server: string[]; ready: RegExp; client: string[] },
  options: RunOptions = {},
): Promise<string> {
  const pinned = (cpu: number, command: string[]): string[] => [
    'taskset',
    '-c',
    `${cpu}`,
    ...command,
  ];
  const server = start(pinned(cpus[1], ['stdbuf', '-oL', ...commands.server]), options);
  try {
    await new Promise((resolve, reject) => {
      let printed = '';
      server.child.stdout?.on('data', (text: string) => {
        if (commands.ready.test((printed += text))) resolve(undefined);
      });
      server.then(() => reject(new Error(`${commands.server[0]} ended early: ${printed}`)), reject);
    });
    const [output] = await Promise.all([run(pinned(cpus[0], commands.client), options), server]);
    return output;
  } finally {
    server.child.kill();
  }
}

/**
 * Runs `PROGRAM ROLE ARGS` as a server and as a client, and returns the number that the client
 * prints.
 */
export async function bothEnds(
  settings: Settings,
  program: string[],
  args: string[],
): Promise<number> {
  const [server, client] = ['server', 'client'].map((role) => [...program, role, ...args]);
  return Number(await runPair(settings, { server, ready: /listening/, client }));
}

/** Runs a script of ours as `SCRIPT ARGS ROLE PORT` at both ends, and returns the client's number. */
export async function scriptAtBothEnds(
  settings: Settings,
  script: string,
  ...args: string[]
): Promise<number> {
  return bothEnds(settings, [process.execPath, pathOf(script), ...args], [await freePort()]);
}

export async function freePort(): Promise<string> {
  const server = createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address() as AddressInfo;
  await once(server.close(), 'close');
  return `${port}`;
}

interface PerfRun {
  readonly test: Test;
  readonly size: number;
  readonly style?: Style;
  readonly iterations?: number;
  readonly adapter: string;
  readonly link: Link;
}

/** Returns one figure from `udapl perf`. Throws if the run used another link than `link`. */
export async function perf(
  { cpus }: Settings,
  field: 'p50Micros' | 'messagesPerSecond' | 'mebibytesPerSecond',
  { test, link, ...flags }: PerfRun,
): Promise<number> {
  const options = Object.entries({ ...flags, cpus: cpus.join() }).map(
    ([name, value]) => `--${name}=${value}`,
  );
  const command = [process.execPath, pathOf('../cli/main.js'), 'perf', test, '--json', ...options];
  const env = flags.adapter === 'soft' ? { UDAPL_LINKS: link } : {};
  const result = JSON.parse(await run(command, { env })) as Result;
  if (result.link !== link) throw new Error(`${test} ran over ${result.link}, not ${link}`);
  return result[field] ?? NaN;
}
