/**
 * Serves from a worker that ends in each way, while a client sends to it. Then the process exits in
 * the middle of traffic. It prints each way in which a worker has ended.
 */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { isMainThread, parentPort, Worker } from 'node:worker_threads';
import { releaseOnExit } from 'udapl';
import { connect, listen } from 'udapl/channel';
import { startServers, useServers } from './traffic.js';

const ENDINGS = {
  close: (worker) => worker.postMessage('close'),
  exit: (worker) => worker.postMessage('exit'),
  throw: (worker) => worker.on('error', () => {}).postMessage('throw'),
  terminate: (worker) => worker.terminate(),
};

async function startWorker() {
  const worker = new Worker(new URL(import.meta.url));
  releaseOnExit(worker);
  const [ports] = await once(worker, 'message');
  return { worker, ports };
}

/** Resolves once the traffic flows, with a promise of the error that stops it. */
async function keepBusy(port) {
  const channel = await connect({ port });
  const roundTrip = () => Promise.all([channel.receive(), channel.send('ping')]);
  await roundTrip();
  const loop = async () => {
    for (;;) await roundTrip();
  };
  return { stopped: loop().catch((error) => error) };
}

/** Deno reports the end of a terminated worker a moment before it releases what the worker had. */
async function takeOver(port) {
  try {
    (await listen({ port })).close();
  } catch (error) {
    if (error.code !== 'DAT_CONN_QUAL_IN_USE' || !process.versions.deno) throw error;
    await sleep(5);
    await takeOver(port);
  }
}

if (isMainThread) {
  for (const [name, end] of Object.entries(ENDINGS)) {
    const { worker, ports } = await startWorker();
    const exited = new Promise((resolve) => worker.once('exit', resolve));
    if (name === 'close') await useServers(ports, process.env.UDAPL_LINKS);
    const busy = name === 'close' ? undefined : await keepBusy(ports.echo);
    end(worker);
    await exited;
    if (busy) assert.match((await busy.stopped).code, /^DAT_CONNECTION_EVENT_/);
    await takeOver(ports.echo);
    console.log(name);
  }
  await keepBusy((await startWorker()).ports.echo);
  await keepBusy((await startServers()).ports.echo);
  process.exit(0);
} else {
  const servers = await startServers();
  parentPort.once('message', (ending) => {
    if (ending === 'throw') throw new Error('The worker fails');
    if (ending === 'exit') process.exit(0);
    void servers.close();
  });
  parentPort.postMessage(servers.ports);
}
