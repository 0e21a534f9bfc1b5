/** Takes a large message from a worker that is alive, and from one whose end it has not noticed. */
import { existsSync, readlinkSync } from 'node:fs';
import { isMainThread, Worker, workerData } from 'node:worker_threads';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';

/** Small enough that malloc keeps the memory mapped when it is freed. */
const SIZE = 100_000;
const pz = openAdapter('soft', { links: ['shm'] }).createProtectionZone();
const evd = pz.adapter.createEventDispatcher();
const ep = pz.createEndpoint({ receives: evd, requests: evd });

if (isMainThread) {
  const point = pz.adapter.listen();
  const thread = new Int32Array(new SharedArrayBuffer(4));
  const worker = new Worker(new URL(import.meta.url), { workerData: { port: point.port, thread } });
  await (await firstValueFrom(point.requests$)).accept(ep);
  await ep.send(pz.allocate(8));
  const receive = () => {
    ep.postReceive(pz.allocate(SIZE));
    for (let event; ;) if ((event = evd.dequeue())) return event.status;
  };
  // From here on the event loop does not run, so the connection stays among those that are polled.
  Atomics.wait(thread, 0, 0);
  const alive = receive();
  void worker.terminate();
  while (existsSync(`/proc/self/task/${thread[0]}`));
  console.log(JSON.stringify({ alive, dead: receive() }));
  pz.adapter.close();
} else {
  const ready = ep.receive(pz.allocate(8));
  await ep.connect({ port: workerData.port });
  await ready;
  const message = pz.register(new Uint8Array(SIZE).fill(0x41));
  ep.postSend(message);
  ep.postSend(message);
  Atomics.store(workerData.thread, 0, Number(readlinkSync('/proc/thread-self').split('/').at(-1)));
  Atomics.notify(workerData.thread, 0);
  await ep.closed;
}
