/** The rdma_cm events that the lab's devices cannot be made to send. */
import { constants } from 'node:os';
import test from 'ava';
import { CmEventType } from '../../../dist/ffi/rdma/rdmacm.js';
import { connectFailureOf } from '../../../dist/provider/verbs/failures.js';

const { ECONNREFUSED, EINVAL, ENETUNREACH, ETIMEDOUT } = constants.errno;

const CASES = [
  ['ROUTE_ERROR', -ETIMEDOUT, 0, 'unreachable'],
  ['UNREACHABLE', -ETIMEDOUT, 0, 'timed-out'],
  ['UNREACHABLE', -ENETUNREACH, 0, 'unreachable'],
  ['CONNECT_ERROR', -EINVAL, 0, 'non-peer-rejected'],
  ['REJECTED', 10, 148, 'non-peer-rejected'],
  ['REJECTED', -ECONNREFUSED, 0, 'non-peer-rejected'],
  ['REJECTED', -ECONNREFUSED, 4, 'peer-rejected'],
];

for (const [name, status, length, reason] of CASES) {
  test(`${name} with status ${status} and ${length} bytes is ${reason}`, (t) => {
    const type = CmEventType[`RDMA_CM_EVENT_${name}`];
    const event = { type, status, privateData: new Uint8Array(length) };
    t.is(connectFailureOf(event, 'here').reason, reason);
  });
}

test('an unknown event ends nothing', (t) => {
  t.is(connectFailureOf({ type: 99, status: 0, privateData: new Uint8Array() }, 'here'), undefined);
});
