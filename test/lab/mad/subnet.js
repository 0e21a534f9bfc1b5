/** A simulated InfiniBand subnet. ibsim listens only on local sockets, under a name of its own. */
import { execFile, spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';

/** Sets the window title, clears the screen, overwrites the line and reverses the text. */
export const HOSTILE = '\x1b]0;owned\x07\x1b[2J\x9b31m\b\u202eevil';

export async function startSubnet() {
  // Each client writes a folder into its working directory.
  const cwd = mkdtempSync(join(tmpdir(), 'udapl-ibsim-'));
  const topology = readFileSync(new URL('subnet.net', import.meta.url), 'utf8');
  writeFileSync(join(cwd, 'net'), topology.replace('"HOSTILE"', `"${HOSTILE}"`));
  // Nothing else is inherited: IBSIM_SERVER_NAME would send the clients to another host.
  const env = {
    PATH: `${process.env.PATH}:/usr/sbin`,
    IBSIM_SOCKNAME: `udapl-${randomUUID()}`,
    OSM_TMP_DIR: cwd,
    OSM_CACHE_DIR: cwd,
  };
  const simulator = spawn('ibsim', ['-s', 'net'], { cwd, env, stdio: ['pipe', 'pipe', 'ignore'] });
  const lines = createInterface(simulator.stdout)[Symbol.asyncIterator]();
  const children = new Set([simulator]);
  process.once('exit', () => {
    for (const child of children) child.kill('SIGKILL');
    rmSync(cwd, { recursive: true, force: true, maxRetries: 5 });
  });
  const options = (host, more) => ({ cwd, env: { ...env, SIM_HOST: host, ...more } });

  const subnet = {
    /** Types commands at the simulator's console, and waits until it has carried them out. */
    async command(...commands) {
      // An unknown command is echoed on a line of its own.
      simulator.stdin.write([...commands, 'done', ''].join('\n'));
      for (;;) {
        const { value } = await lines.next();
        if (value === undefined) throw new Error('ibsim has ended');
        if (value.includes("'done' unknown")) return;
      }
    },

    /** Runs a program on a simulated host. */
    run: (command, host = 'Host1') =>
      new Promise((resolve) => {
        const child = execFile('ibsim-run', command, options(host), (error, stdout, stderr) => {
          children.delete(child);
          resolve({ status: error === null ? 0 : (error.code ?? error.signal), stdout, stderr });
        });
        children.add(child);
      }),

    /** Starts a program to which the simulator forwards requests, and waits for its first line. */
    async startServer(command, host) {
      const stdio = ['pipe', 'pipe', 'inherit'];
      const child = spawn('ibsim-run', command, { ...options(host, { SIM_SET_ISSM: '1' }), stdio });
      children.add(child);
      const output = createInterface(child.stdout)[Symbol.asyncIterator]();
      await output.next();
      return async () => {
        child.stdin.end();
        const [{ value }] = await Promise.all([output.next(), once(child, 'close')]);
        return value;
      };
    },

    /** Gives every port a LID, and every switch its routes. */
    manage: () => subnet.run(['opensm', '--once', '--log_file', join(cwd, 'opensm.log')]),

    async stop() {
      simulator.kill();
      await once(simulator, 'close');
    },
  };
  await subnet.command();
  return subnet;
}
