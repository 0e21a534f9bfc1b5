/** An echo server that only its standard input keeps alive. It prints its port. */
import { setTimeout } from 'node:timers/promises';
import { openAdapter } from 'udapl';

const ia = openAdapter('soft', { progress: 'interrupt' }).unref();
const zone = ia.createProtectionZone();
const evd = ia.createEventDispatcher();
// Lets the engine fall asleep. Unreferenced objects do not wake it by taking a reference.
await setTimeout(1);

const point = ia.listen({ createEndpoints: { zone, requests: evd, receives: evd } });
evd.events$.subscribe(({ operation, status, endpoint, segment, length }) => {
  if (operation === 'receive' && status === 'success') endpoint.postSend(segment.slice(0, length));
});
void (async () => {
  for await (const request of point) {
    request.endpoint.postReceive(zone.allocate(64));
    await request.accept();
  }
})();
console.log(point.port);
process.stdin.resume();
