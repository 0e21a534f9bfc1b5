import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { inflateSync } from 'node:zlib';
import test from 'ava';
import { start, succeeds } from '../cli/programs.js';
import { EXAMPLES } from '../protocols/mpi/outcomes.js';

const folder = mkdtempSync(join(tmpdir(), 'udapl-heat-'));
const picture = join(folder, 'heat.png');
test.after.always(() => rmSync(folder, { recursive: true }));

const FLAGS = {
  cg: ['--size', 23],
  ep: [],
  heat: ['--size', 50, '--steps', 101, '--output', picture],
  sort: ['--keys', 200_001],
};

async function passes(t, name, ranks, flags, env) {
  const script = fileURLToPath(new URL(`../../dist/examples/mpi-${name}.js`, import.meta.url));
  const output = await succeeds(
    t,
    start(t, 'cli/main.js', ['run', '-n', ranks, script, ...flags], env),
  );
  EXAMPLES[name](t, output, ranks, 'soft');
}

for (const [name, flags] of Object.entries(FLAGS)) {
  for (const ranks of [1, 2, 3, 4, 7]) {
    test.serial(`${name} passes with ${ranks} ranks`, (t) => passes(t, name, ranks, flags));
  }
}

test.serial('cg passes with fewer rows than ranks', (t) => passes(t, 'cg', 3, ['--size', 2]));

test.serial('sort passes with fewer keys than ranks', (t) => passes(t, 'sort', 3, ['--keys', 2]));

test.serial('heat passes over TCP, and draws hot spots on a cold plate', async (t) => {
  await passes(t, 'heat', 3, FLAGS.heat, { UDAPL_LINKS: 'tcp' });
  const png = readFileSync(picture);
  t.deepEqual(
    [png.toString('latin1', 1, 4), png.readUInt32BE(16), png.readUInt32BE(20)],
    ['PNG', 50, 50],
  );
  t.is(png.subarray(-8).toString('hex'), '49454e44ae426082');
  const rows = inflateSync(png.subarray(41, 41 + png.readUInt32BE(33)));
  const redAt = (x, y) => rows[y * 151 + 1 + 3 * x];
  t.deepEqual([rows.length, redAt(15, 17), redAt(49, 0)], [50 * 151, 255, 0]);
});
