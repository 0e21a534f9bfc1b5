/** Runs the cases against an adapter, with no test runner. */
import { setTimeout as sleep } from 'node:timers/promises';
import { type AdapterOptions, openAdapter } from '../../dat/index.js';
import {
  checkChoice,
  checkInteger,
  checkOptions,
  invalidParameter,
} from '../../support/arguments.js';
import type { Case } from './case.js';
import { CASES } from './cases/index.js';
import {
  hasPeerProgram,
  NO_PEER_PROGRAM,
  Peer,
  type PeerPlacement,
  peerProgram,
  PLACEMENTS,
} from './peer.js';
import { type AdapterChoice, SideRunner } from './side-runner.js';

export interface ConformanceOptions {
  /** The options for `openAdapter`, at both ends. */
  readonly adapterOptions?: AdapterOptions;
  /** Where the server side of each case runs. The default, `'thread'`, is the calling thread. */
  readonly peer?: PeerPlacement;
  /** The URL of a module that each thread imports first, to register a provider. */
  readonly preload?: URL | string;
  /** The names of the cases to run; by default, all of `conformanceCases`. */
  readonly cases?: readonly string[];
  /** Milliseconds that each case may take; a minute by default. */
  readonly timeout?: number;
}

export interface ConformanceResult {
  readonly name: string;
  readonly outcome: 'passed' | 'failed' | 'skipped';
  /** What went wrong, or for a skip what the case needs and the adapter, or a bundle, lacks. */
  readonly reason?: string;
}

/** The name of each case, as "topic: behaviour". */
export const conformanceCases: readonly string[] = Object.freeze(CASES.map(({ name }) => name));

const DEFAULT_TIMEOUT_MS = 60_000;
/** After a failure, how long the stopped scripts get to report what they were waiting for. */
const STOP_GRACE_MS = 500;

/** Runs the cases one by one, and yields each result as it comes. A failure does not throw. */
export async function* runConformance(
  adapter?: string,
  options: ConformanceOptions = {},
): AsyncGenerator<ConformanceResult, void, undefined> {
  const known = ['adapterOptions', 'peer', 'preload', 'cases', 'timeout'] as const;
  checkOptions('runConformance', options, known);
  const placement = checkChoice('peer', options.peer ?? 'thread', PLACEMENTS);
  const timeout = checkInteger('timeout', options.timeout ?? DEFAULT_TIMEOUT_MS, 1, 2 ** 31 - 1);
  const tests = chooseCases(options.cases ?? conformanceCases);
  if (placement !== 'thread') peerProgram();
  const preload = options.preload === undefined ? [] : [checkUrl(options.preload)];
  for (const module of preload) await import(module);

  const choice = { name: adapter, options: options.adapterOptions ?? {} };
  const probe = openAdapter(choice.name, choice.options);
  const { attributes } = probe;
  probe.close();

  let shared: Peer | undefined;
  try {
    for (const test of tests) {
      const { name, needs = [] } = test;
      const lacks = needs.filter((need) => !attributes[need]);
      if (lacks.length > 0) {
        const reason = lacks.map((need) => `${need} is ${String(attributes[need])}`).join(', ');
        yield { name, outcome: 'skipped', reason };
        continue;
      }
      if (test.serverDies && !hasPeerProgram) {
        yield { name, outcome: 'skipped', reason: NO_PEER_PROGRAM };
        continue;
      }
      let peer;
      if (test.serverDies) peer = await Peer.start('process', preload);
      else if (test.server !== undefined) {
        peer = shared = shared?.alive ? shared : await Peer.start(placement, preload);
      }
      const reason = await runCase(test, choice, peer, timeout);
      // After a failure the peer may still be running its script, so the next case gets a new one.
      if (reason !== undefined || test.serverDies) await peer?.end();
      yield reason === undefined
        ? { name, outcome: 'passed' }
        : { name, outcome: 'failed', reason };
    }
  } finally {
    await shared?.end();
  }
}

function chooseCases(names: readonly string[]): Case[] {
  if (!Array.isArray(names)) throw invalidParameter('cases', 'an array of names', names);
  return names.map((name) => {
    const test = CASES.find((each) => each.name === name);
    if (test === undefined) throw invalidParameter('A case', 'in conformanceCases', name);
    return test;
  });
}

function checkUrl(module: URL | string): string {
  if (URL.canParse(String(module))) return String(module);
  throw invalidParameter('preload', "a URL, such as new URL('./x.js', import.meta.url)", module);
}

/** Resolves with `undefined` if the case passed, or else with its failures, the earliest first. */
async function runCase(
  test: Case,
  adapter: AdapterChoice,
  peer: Peer | undefined,
  timeout: number,
): Promise<string | undefined> {
  const failures: string[] = [];
  let interrupt: () => void;
  const interrupted = new Promise<void>((resolve) => (interrupt = resolve));
  const recordFailure = (failure: string | undefined): void => {
    if (failure === undefined) return;
    failures.push(failure);
    interrupt();
  };

  const client = new SideRunner((value) => peer?.send({ type: 'oob', value }));
  const server = peer && runServer(test, adapter, peer, client);
  const ended = Promise.all([
    client.run(test, 'client', adapter).then(recordFailure),
    server?.then(recordFailure),
  ]);
  const deadline = setTimeout(recordFailure, timeout, `The case took more than ${timeout} ms`);
  await Promise.race([ended, interrupted]);
  clearTimeout(deadline);
  if (failures.length === 0) return undefined;

  peer?.send({ type: 'stop' });
  client.stop();
  await Promise.race([ended, sleep(STOP_GRACE_MS)]);
  return failures.join('\n');
}

function runServer(
  test: Case,
  adapter: AdapterChoice,
  peer: Peer,
  client: SideRunner,
): Promise<string | undefined> {
  return new Promise((resolve) => {
    peer.onEvent = (event) => {
      if (event.type === 'oob') client.deliver(event.value);
      if (event.type === 'done') resolve(event.failure);
      if (event.type !== 'exit') return;
      const planned = test.serverDies === true && event.cause === 'SIGKILL';
      resolve(planned ? undefined : `The server's thread or process ended: ${event.cause}`);
    };
    peer.send({ type: 'start', name: test.name, adapter });
  });
}
