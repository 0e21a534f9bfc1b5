/** Connects to itself twice under the limit that the argument names, and prints the link. */
import assert from 'node:assert/strict';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { claimName } from '../../../../dist/ffi/libc/unix-socket.js';
import { socketName } from '../../../../dist/provider/soft/shm/greeting.js';
import { pattern, range } from '../../../helpers.js';
import { forbid } from './sandbox.js';

const SIZE = 1 << 20;
const NOBODY = 65534;
const [limit] = process.argv.slice(2);

if (limit === 'memfd_create' || limit === 'process_vm_readv') forbid(limit);
if (limit === 'nobody') process.setuid(NOBODY);

let link;
for (let round = 0; round < 2; round++) {
  const ia = openAdapter('soft', { links: ['shm', 'tcp'] });
  const pz = ia.createProtectionZone();
  let point = ia.listen();
  if (limit === 'name') {
    point.close();
    claimName(socketName(point));
    point = ia.listen({ port: point.port });
  }
  const word = new Uint8Array(8);
  if (limit === 'keys' && round === 0) {
    for (let i = 0; i < 50_000; i++) pz.register(word, { access: ['remote-read'] });
  }
  const a = pz.createEndpoint();
  const b = pz.createEndpoint();
  const accepted = firstValueFrom(point.requests$).then((request) => request.accept(b));
  await Promise.all([a.connect({ port: point.port }), accepted]);
  const sink = pz.allocate(SIZE);
  await Promise.all([a.send(pz.register(pattern(SIZE))), b.receive(sink)]);
  assert.deepEqual(sink.bytes, pattern(SIZE));
  if (limit === 'mappings') {
    const regions = range(1100).map(() => pz.allocate(8, { access: ['remote-read'] }));
    for (const region of [...regions, ...regions])
      await a.read(sink.segment(0, 8), region.remote());
  }
  ({ link } = a);
  ia.close();
}
console.log(link);
