/** Prints more than a pipe holds, as many lines as the argument says, and exits without waiting. */
import { writeFileSync } from 'node:fs';

for (const name of ['stdout', 'stderr']) {
  for (let line = 0; line < Number(process.argv[2]); line++) {
    process[name].write(`line ${line} ${'.'.repeat(60)}\n`);
  }
}
writeFileSync('/dev/stdout', 'by name\n');
writeFileSync('/dev/stderr', 'by name\n');
process.exit(0);
