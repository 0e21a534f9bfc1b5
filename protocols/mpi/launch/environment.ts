/** Finds out from environment variables what has started this process. */
import { fstatSync } from 'node:fs';
import { Socket } from 'node:net';
import { isMainThread } from 'node:worker_threads';
import type { DatError } from '../../../dat/index.js';
import { invalidState } from '../../../support/arguments.js';
import { readSystemFile } from '../../../support/system-files.js';
import { integerOf } from '../pmi/lines.js';
import type { Launch } from './launcher.js';
import { PmiLauncher } from './pmi.js';
import { PmixLauncher } from './pmix.js';
import { type Meeting, meetingOfSlurm, meetingOfVariables } from './rendezvous/meeting.js';
import { Member } from './rendezvous/member.js';
import { Root } from './rendezvous/root.js';
import { type Env, integerVariable } from './variables.js';

/** Launchers that we cannot use: the variables for the rank and the size, and what is wrong. */
const UNUSABLE = [
  ['PALS_RANKID', undefined, "HPE's PALS has started this process without PMIx"],
  ['ALPS_APP_PE', undefined, "Cray's aprun has started this process"],
  ['JSM_NAMESPACE_RANK', 'JSM_NAMESPACE_SIZE', "LSF's jsrun has started this process without PMIx"],
  ['FLUX_TASK_RANK', 'FLUX_JOB_SIZE', 'Flux has started this process without PMI_FD'],
  ['MV2_COMM_WORLD_RANK', 'MV2_COMM_WORLD_SIZE', 'MVAPICH has started this process without PMI_FD'],
  ['MPIRUN_RANK', 'MPIRUN_NPROCS', "MVAPICH's mpirun_rsh has started this process"],
  ['MP_CHILD', 'MP_PROCS', "IBM's poe has started this process"],
  ['OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE', 'Open MPI has not set PMIX_RANK'],
  ['PMI_PORT', 'PMI_SIZE', 'PMI_FD is not, and PMI over TCP is not supported'],
  ['PMI_RANK', 'PMI_SIZE', 'PMI_FD is not'],
] as const;

/** For each launcher, the variables that tell one of its ranks from any other. */
const IDENTITIES: readonly (readonly string[])[] = [
  ['PMI_FD', 'PMI_PORT', 'PMI_RANK', 'PMI_SIZE'],
  ['PMIX_RANK', 'PMIX_NAMESPACE', 'OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE'],
  ['RANK', 'WORLD_SIZE', 'MASTER_ADDR', 'MASTER_PORT', 'TORCHELASTIC_RUN_ID'],
  ['SLURM_PROCID', 'SLURM_STEP_NUM_TASKS', 'SLURM_JOB_ID', 'SLURM_STEP_ID'],
  ...UNUSABLE.filter(([rank]) => !/^(PMI|OMPI)_/.test(rank)).map(([rank, size]) =>
    size === undefined ? [rank] : [rank, size],
  ),
];

/**
 * A rank sets this to its pid and its identities. Its children inherit the launcher's
 * variables, and learn from this one that they were not meant for them.
 */
const JOINED = 'UDAPL_MPI_JOINED';

const identityOf = (env: Env, names: readonly string[]): string =>
  names.flatMap((name) => (env[name] ? `${name}=${encodeURIComponent(env[name])}` : [])).join();

const badLaunch = (problem: string): DatError =>
  invalidState(
    `${problem}; start the job with \`udapl run\`, mpiexec.hydra, Open MPI's mpirun or srun, ` +
      'or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT',
  );

/**
 * Returns `undefined` if this process is a job by itself. Throws at any sign of a launcher that we
 * cannot use, since every process would otherwise run as rank 0 of 1. `hasOwnLimit` says that the
 * caller limits how long the ranks may take to meet.
 */
export function takeLaunch(env: NodeJS.ProcessEnv, hasOwnLimit = false): Launch | undefined {
  if (!isMainThread) {
    // A worker may have been given an environment of its own.
    if (![env, initialEnvironment()].some(showsLauncher)) return undefined;
    throw invalidState('A rank is a process: call init() on its main thread, not in a worker');
  }
  const launch = chooseLaunch(withoutInherited(env), hasOwnLimit);
  if (launch === undefined) return undefined;
  // In a child process the number would be some other descriptor.
  delete env.PMI_FD;
  const identities = IDENTITIES.map((names) => identityOf(env, names));
  env[JOINED] = [process.pid, ...identities.filter(Boolean)].join(' ');
  return launch;
}

function initialEnvironment(): Env {
  const entries = readSystemFile('/proc/self/environ').matchAll(/([^=\0]+)=([^\0]*)/g);
  return Object.fromEntries([...entries].map(([, name, value]) => [name, value]));
}

function showsLauncher(env: Env): boolean {
  try {
    return chooseLaunch(withoutInherited(env), true) !== undefined;
  } catch {
    return true;
  }
}

/** Copies `env` without empty variables, and without those by which an ancestor has joined a job. */
function withoutInherited(env: Env): Env {
  const [pid, ...identities] = env[JOINED]?.split(' ') ?? [];
  if (pid === `${process.pid}`) {
    throw invalidState('This process has joined its job already, through another copy of udapl');
  }
  const inherited = IDENTITIES.filter((names) =>
    identities.includes(identityOf(env, names)),
  ).flat();
  const entries = Object.entries(env);
  return Object.fromEntries(entries.filter(([name, value]) => value && !inherited.includes(name)));
}

/**
 * Launchers nest, as torchrun does under srun, so the one that is usually innermost goes first. One
 * that has started a single rank may only have started a shell, so it does not hide the others.
 */
function chooseLaunch(env: Env, hasOwnLimit: boolean): Launch | undefined {
  const meet = (meeting: Meeting | undefined): Launch | undefined =>
    meeting && ((events) => new (meeting.rank === 0 ? Root : Member)(meeting, hasOwnLimit, events));
  const hasRank = integerOf(env.RANK) !== undefined;
  const isPmiAlone = env.PMI_SIZE === '1';
  if (isSocket(env.PMI_FD) && !(isPmiAlone && hasRank && isSlurmPmi(env))) return pmiLaunch(env);
  if (hasRank && env.TORCHELASTIC_RUN_ID !== undefined) return meet(meetingOfVariables(env));
  const hasPmix = env.PMIX_RANK !== undefined && !isPmixOfOtherStep(env);
  // A batch script may export WORLD_SIZE for the steps that it starts.
  const hasVariables = hasRank || (env.WORLD_SIZE !== undefined && env.SLURM_JOB_ID === undefined);
  const launch =
    (hasPmix ? pmixLaunch(env) : undefined) ??
    (hasVariables ? meet(meetingOfVariables(env)) : undefined);
  if (launch !== undefined) return launch;
  // This throws, since the socket has been closed.
  if (env.PMI_FD !== undefined && !isPmiAlone) return pmiLaunch(env);
  // Open MPI starts its daemons as a Slurm step, whose variables its one rank inherits.
  if (hasPmix) return undefined;
  for (const [rank, size, problem] of UNUSABLE) {
    const count = size && integerOf(env[size]);
    const sign = env[rank] !== undefined ? rank : rank !== 'PMI_PORT' && count ? size : undefined;
    if (sign !== undefined && count !== 1) throw badLaunch(`${sign} is set, but ${problem}`);
  }
  const step = env.SLURM_STEP_NUM_TASKS === undefined ? undefined : meet(meetingOfSlurm(env));
  if (step === undefined || !hasVariables) return step;
  throw badLaunch('WORLD_SIZE is 1, but Slurm has started several tasks');
}

const stepOf = (env: Env): string => `${env.SLURM_JOB_ID ?? ''}.${env.SLURM_STEP_ID ?? ''}`;

const isSlurmPmi = (env: Env): boolean => env.PMI_JOBID === stepOf(env);

/** A step without PMIx inherits the variables of the step from which it was started. */
function isPmixOfOtherStep(env: Env): boolean {
  const step = /^slurm\.pmix\.(\d+\.\d+)$/.exec(env.PMIX_NAMESPACE ?? '')?.[1];
  return step !== undefined && env.SLURM_HET_SIZE === undefined && step !== stepOf(env);
}

function pmiLaunch(env: Env): Launch {
  const [fd, rank = -1, size = 0] = [env.PMI_FD, env.PMI_RANK, env.PMI_SIZE].map(integerOf);
  if (rank < 0 || rank >= size) throw badLaunch('PMI_RANK is not one of PMI_SIZE ranks');
  if (!isSocket(env.PMI_FD)) {
    throw invalidState(
      'PMI_FD is not an open socket: a wrapper, such as npm, npx or tsx, has closed it; have the ' +
        'launcher start node directly, as in `node job.mjs` or `node --import tsx job.ts`',
    );
  }
  const isSlurm = isSlurmPmi(env);
  return (events) => new PmiLauncher({ socket: new Socket({ fd }), rank, size, isSlurm }, events);
}

function pmixLaunch(env: Env): Launch | undefined {
  const rank = integerVariable(env, 'PMIX_RANK', 0);
  const isSlurm = env.PMIX_NAMESPACE?.startsWith('slurm.') ?? false;
  // The size of a step is not the size of a heterogeneous job.
  const isOneStep = isSlurm && env.SLURM_HET_SIZE === undefined;
  const size = isOneStep ? env.SLURM_STEP_NUM_TASKS : env.OMPI_COMM_WORLD_SIZE;
  if (rank === 0 && size === '1') return undefined;
  return (events) => new PmixLauncher(rank, isSlurm, events);
}

function isSocket(descriptor: string | undefined): boolean {
  try {
    return fstatSync(integerOf(descriptor) ?? -1).isSocket();
  } catch {
    return false;
  }
}
