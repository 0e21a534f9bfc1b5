/** Runs commands in the lab, and declares tests that need it. README.md describes the lab. */
import { spawn, spawnSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import test from 'ava';

/** The project's folder, which is where commands start. */
export const root = fileURLToPath(new URL('../..', import.meta.url));

const PATH = [process.env.PATH, '/usr/sbin', '/sbin'].join(delimiter);

const PANIC = "rdma-lab: a guest's kernel panicked";

/** Each Debian package that a test may need, and a program or file that shows it is there. */
const EVIDENCE = {
  'qemu-system-x86': 'qemu-system-x86_64',
  'busybox-static': 'busybox',
  cpio: 'cpio',
  kmod: 'depmod',
  'xz-utils': 'xzcat',
  iproute2: 'rdma',
  make: 'make',
  gcc: 'gcc',
  'ibverbs-providers': '/etc/libibverbs.d/rxe.driver',
  'ibverbs-utils': 'ibv_devices',
  'rdmacm-utils': 'rping',
  'libibverbs-dev': '/usr/include/infiniband/verbs.h',
  'librdmacm-dev': '/usr/include/rdma/rdma_cma.h',
  'libibumad-dev': '/usr/include/infiniband/umad.h',
  'ibsim-utils': 'ibsim-run',
  opensm: 'opensm',
  'infiniband-diags': 'ibnetdiscover',
  mpich: 'mpiexec.hydra',
  'libmpich-dev': '/usr/share/doc/libmpich-dev',
  'slurm-wlm': 'slurmctld',
  munge: 'munged',
  'libpmix-dev': '/usr/share/doc/libpmix-dev',
  'openmpi-bin': 'mpirun.openmpi',
  perftest: 'ib_send_lat',
  'dapl2-utils': 'dtest',
};

const LAB_PACKAGES = [
  'qemu-system-x86',
  'busybox-static',
  'cpio',
  'kmod',
  'xz-utils',
  'iproute2',
  'make',
  'gcc',
  'ibverbs-providers',
  'rdmacm-utils',
];

function isInstalled(name) {
  const evidence = EVIDENCE[name];
  if (evidence === undefined) throw new Error(`Add the package ${name} to test/lab/lab.js`);
  if (evidence.startsWith('/')) return existsSync(evidence);
  return PATH.split(delimiter).some((folder) => existsSync(join(folder, evidence)));
}

/**
 * Gives a function like ava's `test`, for tests that need these Debian packages. If one is
 * missing the test is skipped, with the command that installs it; in CI it fails instead.
 */
export function testWith(...packages) {
  const missing = packages.filter((name) => !isInstalled(name));
  const remedy = `run: apt-get install ${missing.join(' ')}`;
  return (title, implementation) => {
    if (missing.length === 0) test.serial(title, implementation);
    else if (process.env.CI) test.serial(title, (t) => t.fail(`Packages are missing; ${remedy}`));
    else test.serial.skip(`${title} (${remedy})`, implementation);
  };
}

/** Like `testWith`, for tests that also make network namespaces. */
export function rootTestWith(...packages) {
  if (process.env.CI || spawnSync('unshare', ['--net', 'true']).status === 0) {
    return testWith('iproute2', ...packages);
  }
  return (title, implementation) => test.serial.skip(`${title} (run it as root)`, implementation);
}

/** Like `testWith`, for tests that boot the lab and need these packages besides. */
export const labTestWith = (...packages) => testWith(...LAB_PACKAGES, ...packages);
export const labTest = labTestWith();

/**
 * Boots the lab and runs a shell command on host 1 and, if given, `peer` on host 2. `timeout` is
 * in milliseconds, and `env` is added to the commands' environment.
 *
 * Resolves with the exit `status` (125: the lab failed or timed out) and all of the `output`, in
 * which host 2's lines start with "peer: ". Set RDMA_LAB_VERBOSE to see the output as it comes.
 *
 * A guest's kernel can panic under emulation, whatever it runs (see README.md). That run is
 * reported and repeated, once, so a panic that the command causes still fails.
 */
export async function runInLab(command, options) {
  const first = await bootAndRun(command, options);
  if (!first.output.includes(PANIC)) return first;
  console.error(`Repeating a lab run, which ended with:\n${first.output.slice(-8000)}`);
  return bootAndRun(command, options);
}

function bootAndRun(command, { peer, timeout = 540_000, env = {} } = {}) {
  const hosts = peer === undefined ? [] : ['--peer', peer];
  const lab = spawn(join(root, 'test/lab/rdma-lab'), [...hosts, 'bash', '-c', command], {
    cwd: root,
    stdio: ['ignore', 'pipe', 'pipe'],
    env: {
      ...process.env,
      ...env,
      PATH,
      RDMA_LAB_TIMEOUT: String(Math.ceil(timeout / 1000)),
      RDMA_LAB_ENV: Object.keys(env).join(' '),
    },
  });
  let output = '';
  for (const stream of [lab.stdout, lab.stderr]) {
    stream.setEncoding('utf8').on('data', (text) => {
      output += text;
      if (process.env.RDMA_LAB_VERBOSE) process.stderr.write(text);
    });
  }
  return new Promise((resolve, reject) => {
    lab.on('error', reject).on('close', (status) => resolve({ status, output }));
  });
}

/** Like `runInLab`, but boots only on the first call, so that many tests can share one boot. */
export function sharedRun(command, options) {
  let run;
  return () => (run ??= runInLab(command, options));
}

/** Declares a test for each title of a check that `run`, a `sharedRun`, passes to `runChecks`. */
export function declareChecks(titles, run, declare = labTest) {
  for (const title of titles) {
    declare(title, async (t) => {
      const { output } = await run();
      const failure = output.indexOf(`FAILED: ${title}\n`);
      t.true(output.includes(`passed: ${title} (`), output.slice(Math.max(failure, 0)));
    });
  }
}
