import test from 'ava';
import { RequestOrder } from '../../../dist/provider/verbs/request-order.js';

function ordered(...ids) {
  const reported = [];
  const order = new RequestOrder({ requestCompleted: (...outcome) => reported.push(outcome) });
  for (const id of ids) order.post(id);
  return { order, reported, complete: order.events.requestCompleted };
}

test('a request that finishes early is reported after those before it', (t) => {
  const { order, reported, complete } = ordered(2, 0, 1);
  complete(1, 'success');
  complete(2, 'success');
  t.deepEqual(reported, [[2, 'success']]);
  order.post(2);
  complete(0, 'success');
  t.deepEqual(
    reported.map(([id]) => id),
    [2, 0, 1],
  );
});

test('a failure is reported at once, and what was held behind it is left to the flush', (t) => {
  const { reported, complete } = ordered(0, 1);
  complete(1, 'success');
  complete(0, 'remote-access');
  t.deepEqual(reported, [[0, 'remote-access']]);
});
