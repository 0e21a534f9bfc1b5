/** Living in someone else's program: its async context, its byte streams, its detached buffers. */
import assert from 'node:assert/strict';
import { AsyncLocalStorage } from 'node:async_hooks';
import { take } from 'rxjs';
import { pattern, range, until } from '../../../helpers.js';
import { detach, giveToByteStream, shrinkable } from '../../../hostile.js';
import { assertBytes, MiB, SMALL } from './rig.js';

export default {
  async 'a message that is given to a byte stream takes no other with it'(rig) {
    for (const borrow of [false, true]) {
      const [a, b] = await rig.pair();
      const lengths = [3, 3, 100, 5000, 5000, SMALL, SMALL + 1, SMALL + 1, 3];
      const sends = lengths.map((length, seed) => a.send(pattern(length, seed)));
      const kept = [];
      for (const [seed, length] of lengths.entries()) {
        const { data } = await b.receive({ borrow });
        assertBytes(data, pattern(length, seed));
        if (seed % 2 === 0) giveToByteStream(data);
        else if (!borrow) kept.push([data, pattern(length, seed)]);
      }
      for (const [data, expected] of kept) assertBytes(data, expected);
      await Promise.all([...sends, a.close()]);
    }
  },

  async 'a receive whose memory goes while its message moves does not succeed'(rig) {
    for (const lose of [detach, ({ buffer }) => buffer.resize(0)]) {
      const [a, b] = await rig.pair();
      const target = lose === detach ? new Uint8Array(4 * MiB) : shrinkable(Uint8Array, 4 * MiB);
      const into = () => (queueMicrotask(() => lose(target)), target);
      void a.send(pattern(4 * MiB));
      await assert.rejects(b.receive({ into }), { name: 'DatError', message: /transferred/ });
    }
  },

  async 'handlers run in the context in which they subscribed'(rig) {
    const storage = new AsyncLocalStorage();
    const seen = [];
    const note = (owner) => () => void seen.push([owner, storage.getStore()]);
    const as = (owner, action) => storage.run(owner, () => action(note(owner)));
    const server = await rig.listen();
    for (const owner of ['server 1', 'server 2']) as(owner, (f) => server.channels$.subscribe(f));
    const pair = () => Promise.all([rig.connect(server), rig.accept(server)]);
    const pairs = [await pair(), await pair(), await pair()];
    const [shared, consumed, placed] = pairs.map(([, channel]) => channel);

    as('first', (f) => shared.messages$.pipe(take(1)).subscribe(f));
    as('second', (f) => shared.messages$.subscribe({ next: f, complete: f }));
    // The heir takes over from inside a delivery, with messages still queued.
    const heir = () => as('heir', (f) => consumed.consume(f).subscribe());
    as('consumer', (f) => {
      const subscription = consumed.consume(f, { into: f }).subscribe(() => {
        subscription.unsubscribe();
        heir();
      });
    });
    const received = as('placer', (into) => placed.receive({ into }));

    await storage.run('sender', async () => {
      for (const [a] of pairs) for (const i of range(3)) void a.send(pattern(i));
      await Promise.all([received, ...pairs.map(([a]) => a.close())]);
    });
    await until(() => seen.length >= 6 + 1 + 4 + 2 + 2 + 1);
    assert.deepEqual(
      seen.filter(([owner, store]) => owner !== store),
      [],
    );
    storage.disable();
  },
};
