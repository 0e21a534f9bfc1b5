/** A process that ends the ranks if the launcher dies with no chance to, as by SIGKILL. */
import { type ChildProcess, spawn } from 'node:child_process';
import { closeSync } from 'node:fs';
import { createPipe } from '../../ffi/libc/pipe.js';

/**
 * Reads lines of `RANK GROUP`, or `RANK` once that has ended, until the launcher's death closes its
 * input. If that came during the start, a rank may be missing from the list, and is found by the
 * marker: its descriptor 4 is our 3. The arguments are the size, and the grace in tenths of a second.
 */
const SCRIPT = `
while read -r rank group; do eval "group_$rank=$group"; done
groups= rank=0
while [ $rank -lt $1 ]; do eval "groups=\\"\\$groups \\$group_$rank\\""; rank=$((rank + 1)); done
[ -n "$group_all" ] || for path in /proc/[0-9]*/fd/4; do
  if [ "$path" -ef /proc/$$/fd/3 ]; then path=\${path#/proc/}; groups="$groups \${path%%/*}"; fi
done
signal() {
  left=
  for group in $groups; do kill -$1 -$group && left="$left $group"; done
  groups=$left
}
signal TERM; signal CONT
tenths=$2
while [ -n "$groups" ] && [ $tenths -gt 0 ]; do sleep 0.1; signal 0; tenths=$((tenths - 1)); done
signal KILL`;

export class Watchdog {
  /** Each rank must inherit this as its descriptor 4. */
  readonly marker: number;
  private readonly shell: ChildProcess;

  constructor(size: number, graceMs: number) {
    const { readEnd, writeEnd } = createPipe();
    closeSync(writeEnd);
    this.marker = readEnd;
    const args = ['-c', SCRIPT, 'udapl-watchdog', `${size}`, `${Math.ceil(graceMs / 100)}`];
    // In a session of its own, so that a signal to the launcher's process group misses it.
    this.shell = spawn('/bin/sh', args, {
      detached: true,
      stdio: ['pipe', 'ignore', 'ignore', readEnd],
      env: { PATH: process.env.PATH },
    });
    this.shell.on('error', ({ message }) => {
      process.emitWarning(`The ranks will outlive udapl run if it is killed: ${message}`);
    });
    this.shell.stdin?.on('error', () => undefined);
  }

  watch(rank: number, group: number): void {
    this.tell(`${rank} ${group}`);
  }

  /** Call this when the group is empty, since its id may be reused. */
  forget(rank: number): void {
    this.tell(`${rank}`);
  }

  allStarted(): void {
    this.tell('all started');
  }

  stop(): void {
    this.shell.kill('SIGKILL');
    closeSync(this.marker);
  }

  private tell(line: string): void {
    this.shell.stdin?.write(`${line}\n`);
  }
}
