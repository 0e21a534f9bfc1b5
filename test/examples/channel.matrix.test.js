import { createHash, randomBytes } from 'node:crypto';
import { existsSync } from 'node:fs';
import { mkdtemp, readFile, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import test from 'ava';
import { connect } from 'udapl/channel';
import { fails, start, succeeds } from '../cli/programs.js';

const folder = await mkdtemp(join(tmpdir(), 'udapl-test-'));
test.after.always(() => rm(folder, { recursive: true }));

const copy = (t, role, name, ...flags) =>
  start(t, 'examples/channel-copy.js', [role, join(folder, name), ...flags]);

async function receiver(t, name) {
  const program = copy(t, 'receive', name);
  return { ...program, port: Number((await program.prints(/port (\d+)\n/))[1]) };
}

for (const size of [0, 5 * 2 ** 20 + 17]) {
  test(`a file of ${size} bytes is copied, with a progress bar`, async (t) => {
    const bytes = randomBytes(size);
    await writeFile(join(folder, `${size}`), bytes);
    const receiving = await receiver(t, `${size} copy`);
    const sending = copy(t, 'send', `${size}`, '--port', receiving.port);
    t.true((await succeeds(t, sending)).includes(createHash('sha256').update(bytes).digest('hex')));
    t.regex((await sending.ended).stderr, new RegExp(`█ 100% \\| ${size} of ${size} bytes`));
    await succeeds(t, receiving);
    t.true(bytes.equals(await readFile(join(folder, `${size} copy`))));
  });
}

test('a copy that is cut short leaves no file', async (t) => {
  const receiving = await receiver(t, 'cut');
  const channel = await connect({ adapter: 'soft', port: receiving.port });
  await channel.send(channel.register(randomBytes(1 << 16)).bytes);
  channel.abort();
  await fails(t, receiving, /channel broke|connection .* broke/);
  t.false(existsSync(join(folder, 'cut')));
});

test('a copy never replaces a file', async (t) => {
  await writeFile(join(folder, 'mine'), 'mine');
  await fails(t, copy(t, 'receive', 'mine'), /already exists/);
  t.is(await readFile(join(folder, 'mine'), 'utf8'), 'mine');
});
