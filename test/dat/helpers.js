import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { openAdapter } from 'udapl';
import { connect } from '../helpers.js';

/** A software adapter with a zone, closed when the test ends. */
export function open(t, options) {
  const ia = openAdapter('soft', options);
  t.teardown(() => ia.close());
  return { ia, pz: ia.createProtectionZone() };
}

/** Two connected endpoints of one adapter. Each has a dispatcher for its completions. */
export async function pair(t, options = {}, adapterOptions = {}) {
  const { ia, pz } = open(t, adapterOptions);
  const [a, b] = [0, 1].map(() => {
    const evd = ia.createEventDispatcher({ streams: ['dto'] });
    const ep = pz.createEndpoint({ requests: evd, receives: evd, ...options });
    return { ep, evd, lmr: pz.allocate(4096, { access: ['remote-read', 'remote-write'] }) };
  });
  await connect(a.ep, b.ep);
  return { ia, pz, a, b };
}

/** Runs one of the programs beside this file to its end. A hang shows as the signal SIGKILL. */
export function runProgram(name, args = [], { env, flags = [], timeout = 90_000 } = {}) {
  const path = fileURLToPath(new URL(`programs/${name}.js`, import.meta.url));
  const options = { timeout, killSignal: 'SIGKILL', env: { ...process.env, ...env } };
  return new Promise((resolve) => {
    execFile(process.execPath, [...flags, path, ...args], options, (error, stdout, stderr) => {
      resolve({ status: error?.signal ?? error?.code ?? 0, stdout: stdout.trim(), stderr });
    });
  });
}
