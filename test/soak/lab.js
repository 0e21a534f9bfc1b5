/** The soak between the lab's two hosts. They coordinate by shared files, not the lossy network. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { PeerKiller } from './peer-killer.js';

const pathOf = (name) => `/run/lab/soak-${name}`;
const OVER = pathOf('over');
/** Extra time for booting, and for rounds that end late. */
const SPARE_SECONDS = 900;

export const inLab = existsSync('/run/lab/settings');

export const hostAddress = (host) => `198.51.100.${host}`;

/** The software device needs an explicit address, since its default is loopback. */
export const labAddress = (adapter, host) => (adapter === 'soft' ? hostAddress(host) : undefined);

function post(name, value) {
  writeFileSync(pathOf(`${name}.part`), JSON.stringify(value));
  renameSync(pathOf(`${name}.part`), pathOf(name));
}

/** Waits for a value that `post` has written. Returns undefined if the other host has ended. */
async function collect(name) {
  while (!existsSync(pathOf(name))) {
    if (existsSync(OVER)) return undefined;
    await sleep(200);
  }
  return JSON.parse(readFileSync(pathOf(name)));
}

let orders = 0;

async function order(method, argument) {
  post(`order-${++orders}`, { method, argument });
  const reply = await collect(`reply-${orders}`);
  if (reply === undefined) throw new Error('The other host has failed');
  return reply.result;
}

/** On host 1: stands for the `PeerKiller` on host 2. */
export const remoteKiller = {
  start: (settings) => order('start', { ...settings, address: labAddress(settings.adapter, 2) }),
  runRound: (milliseconds) => order('runRound', milliseconds),
  finish: () => order('finish'),
};

/** On host 2: carries out host 1's orders, until that host has ended. */
export async function serveOrders() {
  const killer = new PeerKiller(['tcp', 'tcp']);
  for (let next; (next = await collect(`order-${++orders}`));) {
    post(`reply-${orders}`, { result: await killer[next.method](next.argument) });
  }
  // If host 1 has failed, children are left, which end when this process does.
  process.exit();
}

/** Boots the lab, and runs the soak in it. Returns the exit status. */
export async function soakInLab({ adapter, duration, loss }) {
  const onLossyHost = (command) =>
    'for link in roce0 iwarp0; do tc qdisc add dev $link root netem loss $SOAK_LOSS% || exit; done; ' +
    `${command}; status=$?; tc -s qdisc show | grep -A1 netem; touch ${OVER}; exit $status`;
  const serve = `node -e 'import("./test/soak/lab.js").then((lab) => lab.serveOrders())'`;
  const options = `--adapter "$SOAK_ADAPTER" --duration ${duration} --loss $SOAK_LOSS`;
  const survive = `node ${process.execArgv.join(' ')} test/soak/main.js ${options}`;
  const lab = spawn(
    'test/lab/rdma-lab',
    ['--peer', onLossyHost(serve), 'bash', '-c', onLossyHost(survive)],
    {
      cwd: fileURLToPath(new URL('../..', import.meta.url)),
      stdio: 'inherit',
      env: {
        ...process.env,
        PATH: `${process.env.PATH}:/usr/sbin:/sbin`,
        SOAK_ADAPTER: adapter,
        SOAK_LOSS: `${loss}`,
        RDMA_LAB_ENV: 'SOAK_ADAPTER SOAK_LOSS',
        RDMA_LAB_TIMEOUT: process.env.RDMA_LAB_TIMEOUT ?? `${duration + SPARE_SECONDS}`,
      },
    },
  );
  const [status] = await once(lab, 'exit');
  return status ?? 1;
}
