/** Runs the project's programs as a user would, on the software device. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';

const DEADLINE_MS = 150_000;

/**
 * Starts a file under dist/, and ends it with the test. `ended` resolves with its status and output, once
 * it and any process that it started have closed their streams.
 */
export function start(t, file, args, env = {}) {
  const path = fileURLToPath(new URL(`../../dist/${file}`, import.meta.url));
  const child = spawn(process.execPath, [path, ...args.map(String)], {
    env: { ...process.env, UDAPL_ADAPTER: 'soft', ...env },
    stdio: ['ignore', 'pipe', 'pipe'],
    timeout: DEADLINE_MS,
  });
  t.teardown(() => child.kill());
  const output = { stdout: '', stderr: '' };
  for (const name of Object.keys(output)) {
    child[name].setEncoding('utf8').on('data', (text) => (output[name] += text));
  }
  const ended = once(child, 'close').then(([status]) => ({ status, ...output }));

  /** Resolves with the match once the program has printed it. */
  const prints = (pattern) =>
    new Promise((resolve, reject) => {
      const check = () => {
        const match = pattern.exec(output.stdout + output.stderr);
        if (match !== null) resolve(match);
      };
      child.stdout.on('data', check);
      child.stderr.on('data', check);
      check();
      ended.then(({ stderr }) => reject(new Error(`It ended without ${pattern}: ${stderr}`)));
    });
  return { child, ended, prints };
}

/** Asserts that the program succeeded, and returns what it printed. */
export async function succeeds(t, { ended }) {
  const { status, stdout, stderr } = await ended;
  t.is(status, 0, stderr);
  return stdout;
}

/** Asserts that the program failed, naming the cause and without a stack trace. */
export async function fails(t, { ended }, cause) {
  const { status, stderr } = await ended;
  t.is(status, 1, stderr);
  t.regex(stderr, cause);
  t.notRegex(stderr, /^\s+at /m);
}
