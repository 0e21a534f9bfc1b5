/** A child process of the soak, which can be stopped and killed. Any other end is a fault. */
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { constants } from 'node:os';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { converseOverPort } from './conversation.js';

// A child ends when its parent has gone, but not while it is stopped.
const stopped = new Set();
process.on('exit', () => stopped.forEach((child) => child.kill('SIGKILL')));
for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) {
  process.on(signal, () => process.exit(128 + constants.signals[signal]));
}

export class Child {
  /** The signal or the status that the process is meant to end with, once it is. */
  expectedEnd = undefined;
  /** The start of a line that the process is meant to print as an error. */
  expectedError = undefined;
  #process;

  constructor(script, settings, variables, answers) {
    this.#process = fork(new URL(script, import.meta.url), [JSON.stringify(settings)], {
      env: { ...process.env, ...variables },
      execArgv: [],
      stdio: ['ignore', 'inherit', 'pipe', 'ipc'],
    });
    createInterface(this.#process.stderr).on('line', (line) => {
      if (!(this.expectedError && line.startsWith(this.expectedError))) console.error(line);
    });
    this.ask = converseOverPort(this.#process, answers);
    this.ended = once(this.#process, 'close').then(([status, signal]) => {
      if ((signal ?? status) !== this.expectedEnd)
        throw new Error(`A process of ${script} ended with ${signal ?? status}`);
    });
  }

  get pid() {
    return this.#process.pid;
  }

  async stop() {
    stopped.add(this.#process);
    this.#process.kill('SIGSTOP');
    const status = `/proc/${this.pid}/status`;
    while (!/^State:\s+T/m.test(readFileSync(status, 'utf8'))) await sleep(1);
  }

  continue() {
    this.#process.kill('SIGCONT');
    stopped.delete(this.#process);
  }

  kill() {
    this.#process.kill((this.expectedEnd = 'SIGKILL'));
    stopped.delete(this.#process);
    return this.ended;
  }
}
