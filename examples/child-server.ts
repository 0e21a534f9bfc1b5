/** Runs the servers of the `rpc-` examples in child processes, none of which outlives its parent. */
import { fork } from 'node:child_process';
import { once } from 'node:events';
import type { Server } from 'udapl/rpc';

export interface ChildServer extends AsyncDisposable {
  readonly port: number;
  /** Resolves with the exit status, or with the name of the signal that ended the process. */
  readonly exited: Promise<string>;
}

/** Runs this program again with `role` as its argument. Disposing of the result ends that process. */
export async function startServer(role: string): Promise<ChildServer> {
  const child = fork(process.argv[1], [role]);
  const exited = once(child, 'exit').then(([status, signal]) => String(status ?? signal));
  const failure = exited.then(() => Promise.reject(new Error(`The ${role} did not start`)));
  const [port] = (await Promise.race([once(child, 'message'), failure])) as [number];
  return {
    port,
    exited,
    async [Symbol.asyncDispose]() {
      if (child.connected) child.disconnect();
      await exited;
    },
  };
}

/** Tells the parent the server's port, and serves until the parent disconnects or dies. */
export async function serveParent(server: Server): Promise<void> {
  await using serving = server;
  if (process.send === undefined) throw new Error('Run this program with no arguments');
  if (!process.connected) return;
  process.send(serving.port);
  await once(process, 'disconnect');
}
