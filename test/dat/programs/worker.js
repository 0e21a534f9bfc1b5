/** Terminates workers in the middle of their traffic, and reports what the parent is left with. */
import { once } from 'node:events';
import { readdirSync } from 'node:fs';
import { isMainThread, parentPort, Worker, workerData } from 'node:worker_threads';
import { firstValueFrom } from 'rxjs';
import { openAdapter, releaseOnExit } from 'udapl';

const ia = openAdapter('soft', { progress: 'interrupt' });
const pz = ia.createProtectionZone();
const lmr = pz.allocate(64);

async function bounce(ep) {
  for (;;) await Promise.all([ep.receive(lmr), ep.send(lmr)]);
}

if (isMainThread) {
  const psp = ia.listen();
  const reasons = new Set();
  const descriptors = [];
  for (let round = 0; round < 6; round++) {
    const worker = new Worker(new URL(import.meta.url), { workerData: psp.port });
    releaseOnExit(worker);
    const listening = once(worker, 'message');
    const ep = pz.createEndpoint();
    await (await firstValueFrom(psp.requests$)).accept(ep);
    const traffic = bounce(ep).catch(() => undefined);
    const [port] = await listening;
    await worker.terminate();
    reasons.add(await ep.closed);
    await traffic;
    ep.close();
    ia.listen({ port }).close();
    descriptors.push(readdirSync('/proc/self/fd').length);
  }
  console.log(JSON.stringify({ reasons: [...reasons], leaked: descriptors[5] - descriptors[1] }));
  ia.close();
} else {
  const ep = pz.createEndpoint();
  await ep.connect({ port: workerData });
  const { port } = ia.listen();
  setTimeout(() => parentPort.postMessage(port), 20);
  await bounce(ep);
}
