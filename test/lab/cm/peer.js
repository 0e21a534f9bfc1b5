/** Runs commands on host 2, where serve-jobs waits for them. */
import assert from 'node:assert/strict';
import { existsSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { until } from '../../helpers.js';

const MOST_TRIES = 600;

let jobs = 0;

/** Resolves with the command's output, if it exits with 0. */
export function onPeer(command) {
  const done = runJob(command);
  // It is awaited later, and an early failure must not end the other checks.
  done.catch(() => undefined);
  return done;
}

async function runJob(command) {
  const name = `/run/lab/${++jobs}`;
  writeFileSync(`${name}.new`, command);
  renameSync(`${name}.new`, `${name}.job`);
  await until(() => existsSync(`${name}.out`), 50);
  const output = readFileSync(`${name}.out`, 'utf8');
  assert.match(output, /exit 0\n$/, `${command}\n${output}`);
  return output;
}

/** Connects a new id, again and again until the peer's program is listening. */
export async function dial(makeId, options) {
  for (let tries = 1; ; tries++) {
    const id = await makeId();
    try {
      return { id, ...(await id.connect(options)) };
    } catch (error) {
      if (error.cause?.code !== 'ECONNREFUSED' || tries === MOST_TRIES) throw error;
      await id.close();
      await sleep(100);
    }
  }
}
