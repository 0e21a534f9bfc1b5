/** Prints more than a pipe holds, as many lines as the argument says, and exits without waiting. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';

// For as long as this child lives, it makes the pipes that it shares non-blocking.
const child = spawn(
  process.execPath,
  ['-e', 'process.stdout; process.stderr; process.send(0); process.on("message", () => {})'],
  { stdio: ['ignore', 'inherit', 'inherit', 'ipc'] },
);
await once(child, 'message');

for (const name of ['stdout', 'stderr']) {
  for (let line = 0; line < Number(process.argv[2]); line++) {
    process[name].write(`line ${line} ${'.'.repeat(60)}\n`);
  }
}
writeFileSync('/dev/stdout', 'by name\n');
writeFileSync('/dev/stderr', 'by name\n');
process.exit(0);
