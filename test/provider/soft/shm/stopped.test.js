/** Peers that are stopped in the middle of a copy. A close that waited for one would never return. */
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { open } from '../../../dat/helpers.js';
import { connect, pattern, until } from '../../../helpers.js';
import { quickOrFull } from '../../../matrix.js';

const SIZE = 4 << 20;
const ACCESS = { access: ['remote-read', 'remote-write'] };

/** Starts a copier, and stops it while it is copying. `resume` returns its report. */
function meet(t) {
  const { ia, pz } = open(t, { links: ['shm'] });
  const point = ia.listen();
  const child = fork(new URL('copier.js', import.meta.url));
  t.teardown(() => child.kill('SIGKILL'));
  return {
    pz,
    async accept() {
      child.send({ port: point.port });
      const ep = pz.createEndpoint();
      await (await firstValueFrom(point.requests$)).accept(ep);
      return ep;
    },
    async stopDuring(operation, remote) {
      child.send({ operation, remote: remote && [...remote.encode()] });
      await once(child, 'message');
      child.kill('SIGSTOP');
      await until(() => /\) T /.test(readFileSync(`/proc/${child.pid}/stat`, 'utf8')));
    },
    async resume() {
      child.kill('SIGCONT');
      return (await once(child, 'message'))[0];
    },
  };
}

/** Each opens part of `memory` to the peer, and returns the remote segment and a function that revokes it. */
const REVOCATIONS = {
  "a region's close": ({ pz, memory }) => {
    const alias = pz.register(memory, ACCESS);
    return [alias.remote(0, SIZE), () => alias.close()];
  },
  "the close of a view's region": ({ pz, memory }) => {
    const alias = pz.register(memory.bytes.subarray(8, SIZE), ACCESS);
    return [alias.remote(), () => alias.close()];
  },
  'an unbind': async ({ pz, ep, memory }) => {
    const rmr = pz.createRemoteRegion();
    return [await rmr.bind(ep, memory.segment(0, SIZE), ACCESS), () => rmr.unbind(ep)];
  },
  "an endpoint's close": ({ ep, memory }) => [memory.remote(0, SIZE), () => ep.close()],
};

for (const name of quickOrFull(["an endpoint's close"], Object.keys(REVOCATIONS))) {
  test.serial(`a stopped writer does not hold up ${name}, and lands nothing after`, async (t) => {
    const { pz, accept, stopDuring, resume } = meet(t);
    const memory = pz.allocate(2 * SIZE, ACCESS);
    const written = memory.bytes.subarray(0, SIZE);
    const kept = memory.bytes.subarray(SIZE);
    kept.set(pattern(SIZE));
    const reader = pz.createEndpoint();
    const other = pz.createEndpoint();
    await connect(reader, other);
    // It is nearly always in a copy, but the test must not end before it has been caught in one.
    for (let report; !/stopped in mid-write/.test(report?.error);) {
      const ep = await accept();
      const [remote, revoke] = await REVOCATIONS[name]({ pz, ep, memory });
      await stopDuring('write', remote);
      // This send refers to the pages that the allocation is about to leave.
      const sent = other.send(memory.segment(SIZE));
      await revoke();
      written.fill(0);
      report = await resume();
      t.is(written.indexOf(0xff), -1);
      const sink = pz.allocate(SIZE);
      await Promise.all([sent, reader.receive(sink)]);
      t.is(Buffer.compare(sink.bytes, pattern(SIZE)), 0);
      ep.close();
    }
    t.is(Buffer.compare(kept, pattern(SIZE)), 0);
    await reader.write(pz.register(Buffer.from('new')), memory.remote());
    t.is(Buffer.from(written.subarray(0, 3)).toString(), 'new');
  });
}

const MEMORY = {
  allocated: (pz) => pz.allocate(SIZE, ACCESS),
  registered: (pz) => pz.register(new Uint8Array(SIZE), ACCESS),
};

for (const kind of quickOrFull(['allocated'], Object.keys(MEMORY))) {
  for (const operation of quickOrFull(['read'], ['read', 'receive'])) {
    test.serial(
      `a stopped ${operation} of ${kind} memory gets no byte from after a close`,
      async (t) => {
        const { pz, accept, stopDuring, resume } = meet(t);
        const memory = MEMORY[kind](pz);
        for (let round = 0; round < quickOrFull(4, 12); round++) {
          const ep = await accept();
          memory.bytes.fill(1);
          // Pieces of one copy each, so that the copy in which it is stopped would complete one.
          const piece = memory.segment(0, 1 << 20);
          if (operation === 'receive') for (let i = 0; i < 5000; i++) void ep.send(piece);
          await stopDuring(operation, memory.remote(0, piece.length));
          ep.close();
          memory.bytes.fill(2);
          t.like(await resume(), { wasWrong: false });
        }
      },
    );
  }
}
