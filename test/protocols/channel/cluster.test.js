/** Servers that share a port: the workers of real clusters, and servers that set `reusePort`. */
import { execFile, fork } from 'node:child_process';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { pathToFileURL } from 'node:url';
import { promisify } from 'node:util';
import test from 'ava';
import { connect, listen } from 'udapl/channel';
import { range, until } from '../../helpers.js';
import { fullMatrix } from '../../matrix.js';
import { root } from '../../package/entry-points.js';
import { releasedBuild, whyUnavailable } from '../../release/released-build.js';

const BOTH = ['shm', 'tcp'];
const LINKS = [BOTH, ['shm'], ['tcp']];
const IN_USE = { code: 'DAT_CONN_QUAL_IN_USE' };
const NOBODY_LISTENS = { code: 'DAT_CONNECTION_EVENT_NON_PEER_REJECTED' };

const on = (links) => ({ adapter: 'soft', adapterOptions: { links } });

function startCluster(t) {
  const primary = fork(new URL('cluster.js', import.meta.url), {
    execArgv: [],
    stdio: ['ignore', 'inherit', 'pipe', 'ipc'],
  });
  // The workers have the same pipe, so it ends only when they all have.
  const stderr = text(primary.stderr);
  const answers = [];
  primary.on('message', ([id, answer]) => answers[id](answer));
  const ask = (command) =>
    new Promise((resolve) => primary.send({ ...command, id: answers.push(resolve) - 1 }));
  const end = () => {
    if (primary.connected) primary.disconnect();
    return stderr;
  };
  t.teardown(end);
  return {
    fork: (options) => ask({ fork: options }),
    stop: ({ pid }, how) => ask({ stop: pid, how }),
    end,
  };
}

/** Starts a server in this process that tells each client its `name`. */
async function serve(t, name, options) {
  const server = await listen({ reusePort: true, ...options });
  server.channels$.subscribe((channel) => channel.send(name));
  t.teardown(() => server.close());
  return server;
}

async function visit(options) {
  const channel = await connect(options);
  const { data } = await channel.receive();
  await channel.close();
  return { name: Buffer.from(data).toString(), link: channel.link };
}

/** Connects until each of `names` has answered. No other may, and every client must get `links[0]`. */
async function reachAll(t, links, where, names) {
  const unseen = new Set(names);
  for (let count = 0; count < 8 || unseen.size > 0; count++) {
    // With three servers, chance alone gets this far less than once in 10^30 runs.
    if (count === 200) return t.fail(`No client reached ${[...unseen]}`);
    const { name, link } = await visit({ ...on(links), ...where });
    t.true(names.includes(name), name);
    t.is(link, links[0]);
    unseen.delete(name);
  }
}

function runModule(source) {
  const command = ['--input-type=module', '-e', source];
  return promisify(execFile)(process.execPath, command, { cwd: root });
}

for (const links of LINKS) {
  const title = links.join(' and ');

  test.serial(`${title}: workers share a port, while they die and restart`, async (t) => {
    const cluster = startCluster(t);
    const first = await cluster.fork(on(links));
    const { port } = first;
    const start = () => cluster.fork({ ...on(links), port });
    const expectServing = async (...workers) => {
      for (const worker of workers) t.like(worker, { port });
      const pids = workers.map(({ pid }) => `${pid}`);
      await reachAll(t, links, { port }, pids);
      if (links === BOTH) await reachAll(t, ['tcp'], { port }, pids);
    };
    const [second, third] = await Promise.all([start(), start()]);
    await expectServing(first, second, third);

    t.is(await cluster.stop(first, 'SIGKILL'), 'SIGKILL');
    await expectServing(second, third);
    const restarted = await start();
    await expectServing(second, third, restarted);
    t.is(await cluster.stop(second, 'disconnect'), 0);
    await expectServing(third, restarted);

    await Promise.all([third, restarted].map((worker) => cluster.stop(worker, 'SIGKILL')));
    await t.throwsAsync(connect({ ...on(links), port }), NOBODY_LISTENS);
    await expectServing(await start());
    t.is(await cluster.end(), '');
  });

  test.serial(`${title}: a server without reusePort gets and causes a conflict`, async (t) => {
    const shared = await serve(t, 'shared', on(links));
    const alone = await serve(t, 'alone', { ...on(links), reusePort: undefined });
    for (const other of LINKS) {
      await t.throwsAsync(listen({ ...on(other), port: shared.port }), IN_USE);
      await t.throwsAsync(listen({ ...on(other), port: alone.port, reusePort: true }), IN_USE);
      (await listen({ ...on(other), port: shared.port, reusePort: true })).close();
    }
    await reachAll(t, links, { port: shared.port }, ['shared']);
    await reachAll(t, links, { port: alone.port }, ['alone']);
  });

  test.serial(`${title}: servers at different addresses keep their own clients`, async (t) => {
    const { port } = await serve(t, 'a', on(links));
    await serve(t, 'b', { ...on(links), port, host: '127.0.0.2' });
    await serve(t, 'c', { ...on(links), port });
    await reachAll(t, links, { port }, ['a', 'c']);
    await reachAll(t, links, { port, host: '127.0.0.2' }, ['b']);
    await t.throwsAsync(connect({ ...on(links), port, host: '127.0.0.3' }), NOBODY_LISTENS);
  });

  const asRoot = process.getuid() === 0 || process.env.CI ? test.serial : test.serial.skip;
  asRoot(`${title}: another user cannot join (needs root)`, async (t) => {
    const { port } = await serve(t, 'ours', on(links));
    const source = `
      import { listen } from 'udapl/channel';
      const options = { ...${JSON.stringify(on(links))}, reusePort: true };
      // Loads all that it needs while it can still read the files.
      (await listen(options)).close();
      process.setuid(12345);
      await listen({ ...options, port: ${port} }).then(
        (server) => server.close(),
        (error) => console.log(error.code),
      );`;
    t.is((await runModule(source)).stdout.trim(), IN_USE.code);
  });
}

test.serial('in workers, port 0 is a port for each, and reusePort: false keeps it', async (t) => {
  const cluster = startCluster(t);
  const [shared, other, alone] = await Promise.all(
    [undefined, undefined, false].map((reusePort) => cluster.fork({ ...on(BOTH), reusePort })),
  );
  t.is(new Set([shared.port, other.port, alone.port]).size, 3);
  t.like(await cluster.fork({ ...on(BOTH), port: alone.port }), IN_USE);
  t.like(await cluster.fork({ ...on(BOTH), port: shared.port, reusePort: false }), IN_USE);
});

test.serial(
  'an adapter that cannot share refuses reusePort, which is not its default',
  async (t) => {
    const cluster = startCluster(t);
    const adapter = 'unsharing';
    const { port } = await cluster.fork({ adapter });
    t.like(await cluster.fork({ adapter, port }), IN_USE);
    t.deepEqual(await cluster.fork({ adapter, reusePort: true }), {
      code: 'DAT_MODEL_NOT_SUPPORTED',
      message: 'unsharing does not support reusePort; check attributes.sharesPorts first',
    });
  },
);

test.serial('reusePort must be a boolean', async (t) => {
  for (const reusePort of [1, 'if-supported']) {
    await t.throwsAsync(listen({ ...on(BOTH), reusePort }), { code: 'DAT_INVALID_PARAMETER' });
  }
});

test.serial(
  'a client finds a server beyond 63 that have left, and they leak nothing',
  async (t) => {
    const first = await serve(t, 'first', on(BOTH));
    const { port } = first;
    const descriptorCount = () => readdirSync('/proc/self/fd').length;
    const before = descriptorCount();
    const servers = await Promise.all(
      range(65).map((i) => serve(t, `${i}`, { ...on(BOTH), port })),
    );
    const last = servers.pop();
    for (const server of servers.slice(1)) server.close();
    await reachAll(t, BOTH, { port }, ['first', '0', '64']);
    for (const server of [servers[0], last]) server.close();
    await until(() => descriptorCount() <= before);
  },
);

test.serial('importing udapl/channel does not load node:cluster', async (t) => {
  const { stdout } = await runModule(`
    import 'udapl/channel';
    const isLoaded = () => process.moduleLoadList.includes('NativeModule cluster');
    console.log(isLoaded());
    await import('node:cluster');
    console.log(isLoaded());`);
  t.is(stdout, 'false\ntrue\n');
});

if (fullMatrix) {
  const withRelease =
    whyUnavailable === undefined || process.env.CI ? test.serial : test.serial.skip;
  withRelease('a client of release 0.1.0 reaches a shared port over TCP', async (t) => {
    const { port } = await serve(t, 'shared', on(BOTH));
    const released = pathToFileURL(join(await releasedBuild(), 'dist/protocols/channel/index.js'));
    const { stdout } = await runModule(`
      import { connect } from '${released}';
      const channel = await connect({ adapter: 'soft', port: ${port} });
      console.log(channel.link, Buffer.from((await channel.receive()).data).toString());
      await channel.close();`);
    t.is(stdout, 'tcp shared\n');
  });
}
