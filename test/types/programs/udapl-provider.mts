import {
  type Device,
  getProvider,
  type QueuePairEvents,
  registerProvider,
  type WorkRequest,
} from 'udapl/provider';

const soft = getProvider('soft');
declare const device: Device;
declare const events: QueuePairEvents;
declare const request: WorkRequest;

// @ts-expect-error Property 'open' is missing
registerProvider({ name: 'mine', list: () => [] });
// @ts-expect-error Type 'Promise<Device>' is missing
registerProvider({ ...soft, open: async () => device });
// @ts-expect-error Type '"ethernet"' is not assignable
registerProvider({ ...soft, list: () => [{ name: 'mine0', transport: 'ethernet', ports: [] }] });

// The engine needs to know whether a poll found work.
// @ts-expect-error Type 'void' is not assignable to type 'boolean'
const silent: Device = { ...device, progress() {} };
// @ts-expect-error possibly 'undefined'
device.inject('port-down');

// @ts-expect-error parameter of type 'CompletionStatus'
events.requestCompleted(request.id, 'ok');
// @ts-expect-error Expected 3-5 arguments
events.receiveCompleted(request.id, 'success');
