import test from 'ava';
import { ReadGate } from '../../../dist/provider/verbs/read-gate.js';
import { WorkFlag } from '../../../dist/provider/work.js';

/** Posts the operations, and gives a function that completes some and says which have started. */
function post(...operations) {
  const started = [];
  const start = ({ id }) => started.push(id);
  const gate = new ReadGate({ requestCompleted: () => {} }, start, () => {});
  operations.forEach((name, id) => {
    const [operation, fenced] = name.split(' ');
    const request = { id, operation, flags: fenced ? WorkFlag.fence : 0 };
    if (gate.admit(request)) start(request);
  });
  return (...ids) => {
    for (const id of ids) gate.events.requestCompleted(id, 'success');
    return started.splice(0);
  };
}

test('reads and other requests take turns, in the order of posting', (t) => {
  const complete = post('send', 'write', 'read', 'fetch-add', 'send', 'read');
  t.deepEqual(complete(), [0, 1]);
  t.deepEqual(complete(0), []);
  t.deepEqual(complete(1), [2, 3]);
  t.deepEqual(complete(2, 3), [4]);
  t.deepEqual(complete(4), [5]);
});

test('a fence waits for reads, and for nothing else', (t) => {
  const complete = post('read', 'read fenced', 'send', 'send fenced');
  t.deepEqual(complete(), [0]);
  t.deepEqual(complete(0), [1]);
  t.deepEqual(complete(1), [2, 3]);
});
