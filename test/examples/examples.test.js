/** Each example needs several processes, so the files beside this one run the others. */
import { createHash } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import test from 'ava';
import { encodeGreeting } from '../../dist/examples/dapl-greeting.js';
import { start, succeeds } from '../cli/programs.js';

test("`npm start`'s program moves a file, and prints its digest", async (t) => {
  const path = fileURLToPath(import.meta.url);
  const digest = createHash('sha256').update(readFileSync(path)).digest('hex');
  const output = await succeeds(t, start(t, 'examples/file-transfer.js', [path]));
  t.regex(output, new RegExp(`SHA-256 +${digest}`));
});

test("dtest's greeting has the original's form", (t) => {
  const greeting = encodeGreeting({ address: '127.0.0.1', adapter: 'ofa-v2-ib0' });
  t.is(greeting.toString(), '0000:00000000:00000000:0100007f:ofa-v2-ib0'.padEnd(128, '\0'));
});
