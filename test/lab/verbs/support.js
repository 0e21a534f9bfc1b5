/** What the checks that run inside the lab share. */
import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';

export const DEVICES = {
  rxe0: { type: 'rxe', link: 'roce0', address: '192.0.2.1', absent: '192.0.2.77' },
  siw0: { type: 'siw', link: 'iwarp0', address: '198.51.100.1', absent: '198.51.100.77' },
};

/** Runs a shell command without blocking the event loop, and gives its output. */
export async function shell(command) {
  return (await promisify(execFile)('bash', ['-ec', command])).stdout;
}

/** Makes a check that gets an open adapter and a zone, and closes them afterwards. */
export function onDevice(name, check) {
  return async () => {
    const ia = openAdapter(name);
    try {
      await check({ ia, pz: ia.createProtectionZone(), name, ...DEVICES[name] });
    } finally {
      ia.close();
    }
  };
}

/** The same checks for each of these devices. */
export function onEach(names, checks) {
  return Object.fromEntries(
    names.flatMap((name) =>
      Object.entries(checks).map(([title, check]) => [`${name}: ${title}`, onDevice(name, check)]),
    ),
  );
}

export async function connect(client, server, { listenOn, host } = {}) {
  const point = server.adapter.listen({ host: listenOn });
  const accepted = firstValueFrom(point.requests$).then((request) => request.accept(server));
  await Promise.all([client.connect({ host, port: point.port }), accepted]);
  point.close();
}

export async function connectedPair(pz, clientOptions, serverOptions) {
  const pair = [pz.createEndpoint(clientOptions), pz.createEndpoint(serverOptions)];
  await connect(...pair);
  return pair;
}

/** The error that a promise rejects with. */
export function failureOf(promise) {
  return promise.then(
    () => Promise.reject(new Error('It should have failed')),
    (error) => error,
  );
}

export async function until(condition) {
  while (!condition()) await sleep(10);
}

export const PROGRAMS = fileURLToPath(new URL('programs.js', import.meta.url));

/** Starts one of programs.js in a process of its own, and waits for its first line. */
export async function startProgram(name, ...args) {
  const child = spawn(process.execPath, [PROGRAMS, name, ...args], {
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  const [line] = await once(createInterface(child.stdout), 'line');
  return { child, output: JSON.parse(line) };
}
