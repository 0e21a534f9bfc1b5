/**
 * The steps of ../interop-steps for our own programs, all in one process: under emulation, loading
 * the package takes much longer than any of them.
 *
 *     node in-turn.js 'step|serve|visit NAME [UDAPL_ADAPTER=ADAPTER] FILE ARGUMENT...'...
 */
import { existsSync, writeFileSync } from 'node:fs';
import { setTimeout } from 'node:timers/promises';
import { pathToFileURL } from 'node:url';
import 'udapl';

const SUFFIXES = { step: '', serve: ' server', visit: ' client' };
const STEP_MS = 120_000;
const TIMED_OUT = 124;

async function run(file, args, label) {
  process.argv = [process.execPath, file, ...args];
  process.exitCode = 0;
  try {
    await import(`${pathToFileURL(file)}?${encodeURIComponent(label)}`);
    return process.exitCode;
  } catch (error) {
    console.error(error.stack);
    return 1;
  }
}

for (const step of process.argv.slice(2)) {
  const [kind, name, ...words] = step.split(' ');
  const [label, ready] = [name + SUFFIXES[kind], `/run/lab/${name}`];
  process.env.UDAPL_ADAPTER = words[0].includes('=') ? words.shift().split('=')[1] : '';
  console.log = console.error = (text) => {
    process.stdout.write(`${text.replace(/^/gm, `[${label}] `)}\n`);
    // A server that failed must not leave its client waiting either.
    if (kind === 'serve' && /^(listening|exit)/.test(text)) writeFileSync(ready, '');
  };
  while (kind === 'visit' && !existsSync(ready)) await setTimeout(200);
  const ended = run(words[0], words.slice(1), label);
  const status = await Promise.race([ended, setTimeout(STEP_MS, TIMED_OUT)]);
  console.log(`exit ${status} after ${Math.round(process.uptime())} s`);
}
process.exit(0);
