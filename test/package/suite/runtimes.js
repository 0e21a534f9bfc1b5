/** The channel and RPC on Bun and Deno, which are fetched here so that `npm ci` need not. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import test from 'ava';
import { env, folder, fromTarball, lazily, run, runWith } from '../projects.js';

const RUNTIMES = {
  bun: { version: '1.5.0', flags: ['--no-install'] },
  deno: { version: '2.9.6', flags: ['run', '--allow-all'] },
};

const binaries = lazily(async () => {
  const prefix = folder('runtimes');
  const packages = Object.entries(RUNTIMES).map(([name, { version }]) => `${name}@${version}`);
  await run(prefix, 'npm', 'install', '--prefix', prefix, ...packages);
  return join(prefix, 'node_modules/.bin');
});

for (const [name, { flags }] of Object.entries(RUNTIMES)) {
  const command = async () => [join(await binaries(), name), ...flags];

  for (const link of ['shm', 'tcp']) {
    const variables = { UDAPL_LINKS: link };

    test(`${name} serves Node over ${link}, and then ends by itself`, async (t) => {
      const [cwd, [program, ...args]] = await Promise.all([fromTarball(), command()]);
      const options = { cwd, env: { ...env, ...variables }, stdio: ['pipe', 'pipe', 'inherit'] };
      const server = spawn(program, [...args, 'peer.js'], options);
      t.teardown(() => server.kill());
      const exited = once(server, 'exit');
      for await (const ports of createInterface(server.stdout)) {
        await runWith(variables)(cwd, 'node', 'peer.js', ports);
        server.stdin.end();
      }
      t.deepEqual(await exited, [0, null]);
    });

    test(`${name} talks to its workers over ${link}, however they end`, async (t) => {
      const [cwd, words] = await Promise.all([fromTarball(), command()]);
      t.is(
        await runWith(variables)(cwd, ...words, 'threads.js'),
        'close\nexit\nthrow\nterminate\n',
      );
    });
  }
}
