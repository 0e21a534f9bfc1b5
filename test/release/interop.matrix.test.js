/** A process of the release and a process of this build understand each other. See README.md. */
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { realpathSync } from 'node:fs';
import { join, relative } from 'node:path';
import { text } from 'node:stream/consumers';
import test from 'ava';
import { start, succeeds, fails } from '../cli/programs.js';
import { root } from '../package/entry-points.js';
import { releasedBuild, whyUnavailable } from './released-build.js';

const DEADLINE_MS = 120_000;

const isSkipped = whyUnavailable !== undefined && !process.env.CI;
const interopTest = (title, implementation) =>
  isSkipped
    ? test.skip(`${title} (${whyUnavailable})`, implementation)
    : test.serial(title, implementation);

const packageRoots = { current: root };
if (!isSkipped) {
  test.before(async (t) => {
    t.is(whyUnavailable, undefined);
    packageRoots.released = await releasedBuild();
  });
}

function startPeer(t, build, link, ...args) {
  const child = fork(new URL('peer.js', import.meta.url), [packageRoots[build], ...args], {
    env: { ...process.env, UDAPL_LINKS: link, PEER_BUILD: build },
    execArgv: [],
    stdio: ['ignore', 'inherit', 'pipe', 'ipc'],
    timeout: DEADLINE_MS,
  });
  t.teardown(() => child.kill());
  const ended = Promise.all([once(child, 'exit'), text(child.stderr)]).then(
    ([[status, signal], stderr]) => ({ status: signal ?? status, stderr }),
  );
  const endedEarly = async () => {
    const { status, stderr } = await ended;
    throw new Error(`The ${build} peer ended with ${status}:\n${stderr}`);
  };
  return {
    library: realpathSync(join(packageRoots[build], 'dist/dat/index.js')),
    nextMessage: async () => (await Promise.race([once(child, 'message'), endedEarly()]))[0],
    finish() {
      child.disconnect();
      return ended;
    },
  };
}

for (const protocol of ['endpoint', 'channel', 'rds']) {
  for (const link of ['shm', 'tcp']) {
    for (const [clientBuild, serverBuild] of [
      ['released', 'current'],
      ['current', 'released'],
    ]) {
      const title = `${protocol} over ${link}: a ${clientBuild} client and a ${serverBuild} server`;
      interopTest(title, async (t) => {
        const server = startPeer(t, serverBuild, link, protocol);
        const address = await server.nextMessage();
        const client = startPeer(t, clientBuild, link, protocol, JSON.stringify(address));
        const peers = [server, client];
        const reports = await Promise.all(peers.map((peer) => peer.nextMessage()));
        for (const [index, { library }] of peers.entries()) {
          t.like(reports[index], { library, link, checkedCount: reports[1 - index].sentCount });
        }
        for (const end of await Promise.all(peers.map((peer) => peer.finish()))) {
          t.deepEqual(end, { status: 0, stderr: '' });
        }
      });
    }
  }
}

for (const [clientBuild, serverBuild] of [
  ['released', 'current'],
  ['current', 'released'],
]) {
  interopTest(`udapl perf: a ${clientBuild} client and a ${serverBuild} server`, async (t) => {
    const perf = (build, ...args) => {
      const main = relative(join(root, 'dist'), join(packageRoots[build], 'dist/cli/main.js'));
      return start(t, main, ['perf', 'send-bw', ...args]);
    };
    const server = perf(serverBuild, '--server', '--port', 0);
    const [, port] = await server.prints(/Listening on 127.0.0.1:(\d+)/);
    const flags = ['127.0.0.1', '--port', port, '--iterations', 300, '--warm-up', 1];
    if (serverBuild === 'released') await fails(t, perf(clientBuild, ...flags, '-b'), /too old/);
    await succeeds(t, perf(clientBuild, ...flags));
    await succeeds(t, server);
  });
}
