import test from 'ava';
import { pair } from './helpers.js';

test('a failure keeps its place behind earlier work that is flushed', async (t) => {
  const { a } = await pair(t);
  for (const cookie of [1, 2, 3]) a.ep.postSend(a.lmr, { cookie });
  // A device may report a request's own failure while those before it are still outstanding.
  const { queues } = a.ep;
  queues.requestCompleted(queues.requests.posted()[1].id, 'remote-responder');
  t.is(await a.ep.closed, 'broken');
  const seen = [];
  a.evd.drain(({ cookie, status }) => seen.push(`${cookie} ${status}`));
  t.deepEqual(seen, ['1 flushed', '2 remote-responder', '3 flushed']);
});
