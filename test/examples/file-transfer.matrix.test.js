import { execFile, fork } from 'node:child_process';
import { createHash, randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import test from 'ava';
import { openAdapter } from 'udapl';
import { fails, start, succeeds } from '../cli/programs.js';

const folder = await mkdtemp(join(tmpdir(), 'udapl-test-'));
test.after.always(() => rm(folder, { recursive: true }));

const transfer = (t, name, env) =>
  start(t, 'examples/file-transfer.js', [name], { INIT_CWD: folder, ...env });

/** Writes a file of random bytes, and returns a pattern for the line that has its digest. */
async function randomFile(name, size) {
  const bytes = randomBytes(size);
  await writeFile(join(folder, name), bytes);
  return new RegExp(`SHA-256 +${createHash('sha256').update(bytes).digest('hex')}`);
}

test.serial("npm start takes shared memory, and a path from the user's folder", async (t) => {
  const digest = await randomFile('a file', 3 * 2 ** 20 + 17);
  const root = fileURLToPath(new URL('../..', import.meta.url));
  const { stdout } = await promisify(execFile)('npm', ['--prefix', root, 'start', 'a file'], {
    cwd: folder,
    env: {
      ...process.env,
      UDAPL_ADAPTER: 'soft',
      UDAPL_LINKS: '',
      npm_config_update_notifier: 'false',
    },
  });
  t.regex(stdout, digest);
  t.regex(stdout, /Adapter +soft\nLink +shm\nLatency +[\d.]+ µs.*\nBandwidth +[\d.]+ MiB\/s/);
});

for (const [size, link] of [
  [0, 'shm'],
  [1, 'shm'],
  [2 ** 20, 'tcp'],
]) {
  test.serial(`a file of ${size} bytes arrives whole over ${link}`, async (t) => {
    const digest = await randomFile(`${size}`, size);
    const output = await succeeds(t, transfer(t, `${size}`, { UDAPL_LINKS: link }));
    t.regex(output, digest);
    t.regex(output, new RegExp(`Link +${link}\n`));
    t.regex(output, size === 0 ? /Bandwidth +none/ : /Bandwidth +[\d.]+ MiB\/s/);
  });
}

test('a missing file is named', (t) => fails(t, transfer(t, 'absent'), /no such file.*absent/));
test('a folder is refused', (t) => fails(t, transfer(t, '.'), /is a folder/));
test('a wrong adapter is named', (t) =>
  fails(t, transfer(t, '.', { UDAPL_ADAPTER: 'nothing' }), /No adapter answers to "nothing"/));

test.serial(
  'the receiver takes no more requests from a sender that receives no reply',
  async (t) => {
    const program = new URL('../../dist/examples/file-transfer.js', import.meta.url);
    const env = { ...process.env, UDAPL_ADAPTER: 'soft', UDAPL_LINKS: 'shm' };
    const receiver = fork(program, ['--receiver'], { env, execArgv: [], silent: true });
    const adapter = openAdapter('soft', { links: ['shm'] });
    t.teardown(() => (adapter.close(), receiver.kill()));
    const zone = adapter.createProtectionZone();
    const endpoint = zone.createEndpoint();
    const request = zone.allocate(4);
    await endpoint.connect((await once(receiver, 'message'))[0]);
    const flood = async () => {
      for (let count = 0; count < 1000; count++) await endpoint.send(request, { timeout: 300 });
    };
    await t.throwsAsync(flood, { code: 'DAT_TIMEOUT_EXPIRED' });
  },
);
