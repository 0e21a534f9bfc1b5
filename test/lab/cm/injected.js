/** The rdma_cm events that no device here gives on demand, put in place of a step's real one. */
import assert from 'node:assert/strict';
import { CmEventType as Type } from '../../../dist/ffi/rdma/rdmacm.js';
import { CmId } from '../../../dist/provider/verbs/cm.js';
import { failureOf } from '../../helpers.js';
import { history } from '../../protocols/cm/suite/world.js';

const UNKNOWN = 99;
const ENETUNREACH = -101;
const ETIMEDOUT = -110;
const EINVAL = -22;

/** The step, the event that it gets, and then the id's event, the reason and the failed step. */
const INJECTIONS = [
  [
    'resolveAddress',
    Type.RDMA_CM_EVENT_ADDR_ERROR,
    ETIMEDOUT,
    'address-error',
    'unreachable',
    'address',
  ],
  [
    'resolveRoute',
    Type.RDMA_CM_EVENT_ROUTE_ERROR,
    ETIMEDOUT,
    'route-error',
    'unreachable',
    'route',
  ],
  ['connect', Type.RDMA_CM_EVENT_UNREACHABLE, ENETUNREACH, 'unreachable', 'unreachable'],
  ['connect', Type.RDMA_CM_EVENT_UNREACHABLE, ETIMEDOUT, 'unreachable', 'timed-out'],
  ['connect', Type.RDMA_CM_EVENT_REJECTED, 28, 'rejected', 'peer-rejected'],
  ['connect', Type.RDMA_CM_EVENT_REJECTED, 8, 'rejected', 'non-peer-rejected'],
  ['connect', Type.RDMA_CM_EVENT_CONNECT_ERROR, EINVAL, 'connect-error', 'non-peer-rejected'],
  ['resolveRoute', UNKNOWN, 0, 'route-error', 'timed-out', 'route'],
  ['connect', UNKNOWN, 0, 'unreachable', 'timed-out'],
];

export default {
  async 'each failure of rdma_cm, and an unknown event, settles an attempt once'(w) {
    for (const [method, type, status, event, reason, step] of INJECTIONS) {
      const id = w.id();
      const target = { host: w.host, port: 1 };
      const [before, call] = {
        resolveAddress: [[], (options) => id.connect({ ...target, ...options })],
        resolveRoute: [['resolveAddress'], (options) => id.connect(options)],
        connect: [['resolveAddress', 'resolveRoute'], (options) => id.connect(options)],
      }[method];
      for (const name of before) await id[name](name === 'resolveAddress' ? target : {});

      const real = CmId.prototype[method];
      CmId.prototype[method] = function () {
        const fake = () =>
          this.destroyed ||
          this.onEvent?.({ type, status, id: this, privateData: new Uint8Array(0) });
        // Twice, as nothing may settle twice.
        for (let count = 0; count < 2; count++) setImmediate(fake);
      };
      const error = await failureOf(call({ timeout: type === UNKNOWN ? 200 : undefined })).finally(
        () => {
          CmId.prototype[method] = real;
        },
      );
      assert.deepEqual([error.reason, error.step], [reason, step], error.message);
      assert.deepEqual((await history(id)).slice(before.length), [event]);
    }
  },
};
