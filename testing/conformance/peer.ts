/** Where the server sides of the cases run: this thread, a worker thread or a child process. */
import { fork } from 'node:child_process';
import { inspect } from 'node:util';
import { Worker } from 'node:worker_threads';
import { DatError, releaseOnExit } from '../../dat/index.js';
import { findProgram } from '../../support/own-files.js';
import { type Command, type Reply, serve } from './server.js';

export type PeerPlacement = 'thread' | 'worker' | 'process';

export const PLACEMENTS: readonly PeerPlacement[] = ['thread', 'worker', 'process'];

export type PeerEvent = Reply | { readonly type: 'exit'; readonly cause: string };

/** The thread or process that runs the server scripts. */
interface Host {
  send(command: Command): void;
  end(): Promise<unknown>;
}

type StartHost = (emit: (event: PeerEvent) => void, preload: string[]) => Host;

const MAIN = findProgram('testing/conformance/server-main.js');

export const hasPeerProgram = MAIN !== undefined;
export const NO_PEER_PROGRAM =
  'A peer in a worker or a process needs a program of udapl, which a bundle lacks';

export function peerProgram(): string {
  if (MAIN !== undefined) return MAIN;
  throw new DatError('DAT_MODEL_NOT_SUPPORTED', `${NO_PEER_PROGRAM}; keep udapl out of the bundle`);
}

const inThread: StartHost = (emit) => {
  // Messages are cloned and asynchronous, as between processes, so cases behave alike everywhere.
  const later = <T>(to: (message: T) => void, message: T): void =>
    void setImmediate(to, structuredClone(message));
  const handle = serve((reply) => later(emit, reply));
  return {
    send: (command) => later(handle, command),
    end() {
      handle({ type: 'stop' });
      return Promise.resolve();
    },
  };
};

const inWorker: StartHost = (emit, preload) => {
  const worker = new Worker(peerProgram(), { argv: preload, execArgv: [] });
  releaseOnExit(worker);
  worker.on('message', emit).on('error', (error) => emit({ type: 'exit', cause: inspect(error) }));
  worker.on('exit', (code) => emit({ type: 'exit', cause: `exit code ${code}` }));
  const exited = new Promise((resolve) => worker.once('exit', resolve));
  return {
    send: (command) => worker.postMessage(command),
    end() {
      // Let the worker close its adapter and exit. Terminate it only if it no longer responds.
      worker.postMessage({ type: 'stop' } satisfies Command);
      worker.postMessage('exit');
      const killTimer = setTimeout(() => void worker.terminate(), 5000);
      return exited.finally(() => clearTimeout(killTimer));
    },
  };
};

const inProcess: StartHost = (emit, preload) => {
  const child = fork(peerProgram(), preload, { serialization: 'advanced', execArgv: [] });
  child.on('message', emit).on('error', (error) => emit({ type: 'exit', cause: inspect(error) }));
  child.on('close', (code, signal) => emit({ type: 'exit', cause: signal ?? `exit code ${code}` }));
  const exited = new Promise((resolve) => child.once('close', resolve));
  return {
    // A send can fail only because the child has gone, which is reported anyway.
    send: (command) => child.send(command, () => undefined),
    end() {
      child.kill('SIGKILL');
      return exited;
    },
  };
};

const HOSTS = { thread: inThread, worker: inWorker, process: inProcess };

/** The runner's handle on a `Host`: it sends commands, and receives replies and the host's exit. */
export class Peer {
  onEvent: (event: PeerEvent) => void = () => undefined;
  alive = true;
  private readonly host: Host;

  private constructor(placement: PeerPlacement, preload: string[]) {
    this.host = HOSTS[placement]((event) => {
      if (event.type === 'exit') this.alive = false;
      this.onEvent(event);
    }, preload);
  }

  static start(placement: PeerPlacement, preload: string[]): Promise<Peer> {
    const peer = new Peer(placement, preload);
    return new Promise((resolve, reject) => {
      peer.onEvent = (event) => {
        if (event.type !== 'exit') resolve(peer);
        else reject(new Error(`The peer ended as it started: ${event.cause}`));
      };
    });
  }

  send(command: Command): void {
    this.host.send(command);
  }

  async end(): Promise<void> {
    this.alive = false;
    await this.host.end();
  }
}
