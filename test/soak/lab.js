/** The soak between the lab's two hosts. They coordinate by shared files, not the lossy network. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { runRound } from './peer-killer.js';

const pathOf = (name) => `/run/lab/soak-${name}`;
const OVER = pathOf('over');
/** Extra time for booting, and for rounds that end late. */
const SPARE_SECONDS = 900;

export const inLab = existsSync('/run/lab/settings');

/** The software device needs an explicit address, since its default is loopback. */
export const labAddress = (adapter, host) =>
  adapter === 'soft' ? `198.51.100.${host}` : undefined;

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

let rounds = 0;

/** On host 1: asks host 2 to run a round, and returns its number of kills. */
export async function runRoundRemotely(peerSettings, milliseconds) {
  post(`round-${++rounds}`, { peerSettings, milliseconds });
  const kills = await collect(`kills-${rounds}`);
  if (kills === undefined) throw new Error('The other host has failed');
  return kills;
}

/** On host 2: runs each round that host 1 asks for. */
export async function serveRounds() {
  for (let order; (order = await collect(`round-${++rounds}`));) {
    const { peerSettings, milliseconds } = order;
    const settings = { ...peerSettings, address: labAddress(peerSettings.adapter, 2) };
    post(`kills-${rounds}`, await runRound(settings, milliseconds, ['tcp', 'tcp']));
  }
}

/** Boots the lab, and runs the soak in it. Returns the exit status. */
export async function soakInLab({ adapter, duration, loss }) {
  const onLossyHost = (command) =>
    'for link in roce0 iwarp0; do tc qdisc add dev $link root netem loss $SOAK_LOSS% || exit; done; ' +
    `${command}; status=$?; tc -s qdisc show | grep -A1 netem; touch ${OVER}; exit $status`;
  const serve = `node -e 'import("./test/soak/lab.js").then((lab) => lab.serveRounds())'`;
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
