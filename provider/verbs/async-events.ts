/** Reads `ibv_get_async_event`, and passes each event to the device or to the object concerned. */
import { readPointer, Scratch, viewAt } from '../../ffi/memory/memory.js';
import { ibvAsyncEvent, ibvContext } from '../../ffi/rdma/verbs-structs.js';
import { AsyncEventType, verbs } from '../../ffi/rdma/verbs.js';
import type { DeviceChange } from '../contract.js';
import type { DescriptorReader } from './event-descriptors.js';

/** An asynchronous event of a queue pair, a completion queue or a shared receive queue. */
export type ObjectEvent =
  | { readonly type: 'failed'; readonly detail: string }
  | { readonly type: 'first-message' }
  | { readonly type: 'last-receive' };

type Translation =
  | { readonly object: ObjectEvent }
  | { readonly port: DeviceChange }
  | { readonly device: DeviceChange }
  | { readonly ignoredBecause: string };

const failed = (detail: string): Translation => ({ object: { type: 'failed', detail } });

const TRANSLATIONS: Record<keyof typeof AsyncEventType, Translation> = {
  IBV_EVENT_CQ_ERR: failed('its completion queue overflowed'),
  IBV_EVENT_QP_FATAL: failed('the device reported a fatal error on the queue pair'),
  IBV_EVENT_QP_REQ_ERR: failed('the peer sent an invalid request'),
  IBV_EVENT_QP_ACCESS_ERR: failed('the peer tried to reach memory that it has no right to'),
  IBV_EVENT_SRQ_ERR: failed('its shared receive queue failed'),
  IBV_EVENT_COMM_EST: { object: { type: 'first-message' } },
  IBV_EVENT_QP_LAST_WQE_REACHED: { object: { type: 'last-receive' } },
  IBV_EVENT_DEVICE_FATAL: { device: 'device-failed' },
  IBV_EVENT_PORT_ACTIVE: { port: 'port-up' },
  IBV_EVENT_PORT_ERR: { port: 'port-down' },
  IBV_EVENT_LID_CHANGE: { port: 'address-changed' },
  IBV_EVENT_GID_CHANGE: { port: 'address-changed' },
  IBV_EVENT_PKEY_CHANGE: { ignoredBecause: 'rdma_cm looks up the partition for each connection' },
  IBV_EVENT_SM_CHANGE: { ignoredBecause: 'connections outlive a change of subnet manager' },
  IBV_EVENT_CLIENT_REREGISTER: { ignoredBecause: 'we register nothing with the subnet manager' },
  IBV_EVENT_SQ_DRAINED: { ignoredBecause: 'we never pause a send queue' },
  IBV_EVENT_PATH_MIG: { ignoredBecause: 'we set no alternate path' },
  IBV_EVENT_PATH_MIG_ERR: { ignoredBecause: 'we set no alternate path' },
  IBV_EVENT_SRQ_LIMIT_REACHED: { ignoredBecause: 'the DAT layer counts receives itself' },
  IBV_EVENT_WQ_FATAL: { ignoredBecause: 'we make no work queues' },
};

const BY_NUMBER = new Map<number, Translation>(
  Object.entries(AsyncEventType).map(([name, type]) => [
    type,
    TRANSLATIONS[name as keyof typeof AsyncEventType],
  ]),
);

export class AsyncEvents implements DescriptorReader {
  readonly descriptor: number;
  /** Keyed by the address of the `ibv_qp`, `ibv_cq` or `ibv_srq`. */
  readonly handlers = new Map<number, (event: ObjectEvent) => void>();
  private readonly event = new Scratch(ibvAsyncEvent.size);

  constructor(
    private readonly context: number,
    private readonly devicePort: number,
    private readonly onChange: (change: DeviceChange) => void,
  ) {
    this.descriptor = viewAt(context, ibvContext.size).getInt32(ibvContext.at.async_fd, true);
  }

  read(): void {
    const { ibv_get_async_event, ibv_ack_async_event } = verbs();
    const { address, view } = this.event;
    while (ibv_get_async_event(this.context, address) === 0) {
      // Acknowledge first: a handler may destroy the object, which blocks on unacknowledged events.
      ibv_ack_async_event(address);
      const translation = BY_NUMBER.get(view.getInt32(ibvAsyncEvent.at.event_type, true));
      if (translation !== undefined) this.dispatch(translation);
    }
  }

  private dispatch(translation: Translation): void {
    const { view } = this.event;
    const { element } = ibvAsyncEvent.at;
    if ('object' in translation) {
      this.handlers.get(readPointer(view, element))?.(translation.object);
    } else if ('device' in translation) {
      this.onChange(translation.device);
    } else if ('port' in translation && view.getInt32(element, true) === this.devicePort) {
      this.onChange(translation.port);
    }
  }
}
