/** Where and how ranks meet at rank 0, when variables are all that their launcher gives them. */
import { lookup } from 'node:dns/promises';
import { isIP } from 'node:net';
import { invalidState, show } from '../../../../support/arguments.js';
import { addressRank, isLoopback } from '../../../../support/ip.js';
import { type Env, integerVariable, requiredVariable } from '../variables.js';

export const SECRET_VARIABLE = 'UDAPL_MPI_SECRET';
const MIN_SECRET_LENGTH = 16;
/** Rank 0 takes the first free port of this many, since a launcher or another job may hold one. */
const PORT_COUNT = 8;
/** Slurm gives a step no port, so one is derived from its ids. These lie below the ephemeral ports. */
const SLURM_PORTS = { first: 20_000, count: 12_000 };
const LOOPBACK = '127.0.0.1';

export interface Meeting {
  readonly rank: number;
  readonly size: number;
  /** Rank 0's host: a name or an address. */
  readonly host: string;
  readonly ports: readonly number[];
  readonly secret: string | undefined;
  /** Tells this job from others that have the same secret, or none. */
  readonly name: string;
}

/** From RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. Returns `undefined` for a job of one rank. */
export function meetingOfVariables(env: Env): Meeting | undefined {
  const size = integerVariable(env, 'WORLD_SIZE', 1);
  if (size === 1 && env.RANK === undefined) return undefined;
  const rank = integerVariable(env, 'RANK', 0, size - 1);
  if (size === 1) return undefined;
  const master = requiredVariable(env, 'MASTER_ADDR').replace(/^\[(.*)\]$/, '$1');
  const port = integerVariable(env, 'MASTER_PORT', 1, 65535);
  return {
    rank,
    size,
    // torchrun gives its host's name even when all the ranks are there.
    host: env.LOCAL_WORLD_SIZE === `${size}` ? LOOPBACK : master,
    ports: portsFrom(port).slice(env.TORCHELASTIC_USE_AGENT_STORE === 'True' ? 1 : 0),
    secret: secretOf(env),
    name: `${port} ${env.TORCHELASTIC_RUN_ID ?? ''}`,
  };
}

/** From the variables of a Slurm step. Returns `undefined` for a step of one task. */
export function meetingOfSlurm(env: Env): Meeting | undefined {
  if (env.SLURM_HET_SIZE !== undefined && env.SLURM_STEP_NUM_TASKS !== env.SLURM_NTASKS) {
    throw invalidState('A heterogeneous Slurm step needs srun --mpi=pmix or --mpi=pmi2');
  }
  const size = integerVariable(env, 'SLURM_STEP_NUM_TASKS', 1);
  if (size === 1) return undefined;
  const rank = integerVariable(env, 'SLURM_PROCID', 0, size - 1);
  const ids = ['SLURM_JOB_ID', 'SLURM_STEP_ID'].map((name) => requiredVariable(env, name));
  const [job, step] = ids.map((id) => Number(id) >>> 0);
  const derived = SLURM_PORTS.first + (((job * 101 + step) * PORT_COUNT) % SLURM_PORTS.count);
  const host =
    env.SLURM_STEP_NUM_NODES === '1'
      ? LOOPBACK
      : (env.MASTER_ADDR ?? firstHost(requiredVariable(env, 'SLURM_STEP_NODELIST')));
  const port = env.MASTER_PORT ? integerVariable(env, 'MASTER_PORT', 1, 65535) : derived;
  const name = `slurm ${ids.join('.')}`;
  return { rank, size, host, ports: portsFrom(port), secret: secretOf(env), name };
}

/** The first name in a Slurm host list: `node01` for `node[01-04,07],login`. */
export function firstHost(list: string): string {
  const first = /^(?:[\w.-]|\[\d[\d,-]*\])+(?=,|$)/.exec(list)?.[0];
  if (first !== undefined) return first.replace(/\[(\d+)[^\]]*\]/g, '$1');
  throw invalidState(`SLURM_STEP_NODELIST is not a list of hosts: ${show(list)}`);
}

/** After 65535 they go on from 1024. */
const portsFrom = (first: number): number[] =>
  Array.from({ length: PORT_COUNT }, (_, index) => first + index).map((port) =>
    port > 65535 ? port - 65536 + 1024 : port,
  );

function secretOf(env: Env): string | undefined {
  const secret = env[SECRET_VARIABLE];
  if (secret === undefined || secret.length >= MIN_SECRET_LENGTH) return secret;
  throw invalidState(`${SECRET_VARIABLE} must have at least ${MIN_SECRET_LENGTH} characters`);
}

/** Rank 0's addresses, IPv4 first. */
export async function resolveRoot({ host }: Meeting): Promise<string[]> {
  if (isIP(host) !== 0) return [host];
  const found = new Set((await lookup(host, { all: true })).map(({ address }) => address));
  return [...found].sort((a, b) => addressRank(a) - addressRank(b));
}

/**
 * Returns rank 0's addresses if the meeting is on loopback, or else `undefined`. Throws if it is not
 * on loopback and has no secret.
 */
export async function loopbackAddresses(meeting: Meeting): Promise<string[] | undefined> {
  const { host, secret } = meeting;
  // A host's own name often resolves to loopback on that host alone.
  if (secret !== undefined && isIP(host) === 0 && host !== 'localhost') return undefined;
  const addresses = await resolveRoot(meeting).catch(() => []);
  if (addresses.length > 0 && addresses.every(isLoopback)) return addresses;
  if (secret !== undefined) return undefined;
  throw invalidState(
    `The ranks meet at ${show(host)}, which is not loopback, so set ${SECRET_VARIABLE} to the ` +
      'same random text for all of them',
  );
}
