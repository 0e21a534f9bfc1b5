import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import test from 'ava';
import { runProgram } from '../../dat/helpers.js';

test("without rdma-core the kernel's devices are listed with the remedy, and warned of", async (t) => {
  // The loader gives up at the first file of that name, so this hides an installed library.
  const folder = mkdtempSync(join(tmpdir(), 'udapl-'));
  t.teardown(() => rmSync(folder, { recursive: true }));
  writeFileSync(join(folder, 'libibverbs.so.1'), '');
  const env = { LD_LIBRARY_PATH: folder, UDAPL_ADAPTER: '' };
  const { status, stdout } = await runProgram('no-rdma-core', [], { env });
  t.is(status, 0);
  const { adapters, code, detail } = JSON.parse(stdout);
  t.like(adapters, [{ name: 'rxe0', provider: 'verbs', ports: [] }, { name: 'soft' }]);
  t.regex(adapters[0].problem, /apt-get install libibverbs1/);
  t.deepEqual([code, detail], ['UDAPL_SOFT_FALLBACK', `rxe0: ${adapters[0].problem}`]);
});
