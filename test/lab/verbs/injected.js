/** The asynchronous events that no device here gives on demand, put in as if it had sent them. */
import assert from 'node:assert/strict';
import { viewAt, writePointer } from '../../../dist/ffi/memory/memory.js';
import { CmEventType } from '../../../dist/ffi/rdma/rdmacm.js';
import { ibvAsyncEvent } from '../../../dist/ffi/rdma/verbs-structs.js';
import { AsyncEventType, verbs } from '../../../dist/ffi/rdma/verbs.js';
import { failureOf } from '../../helpers.js';
import { connectedPair, exchange, onEach } from './support.js';

/** Has libibverbs give an event about a native object. Twice, as nothing may be reported twice. */
function inject(ia, type, { handle }) {
  const library = verbs();
  const real = { ...library };
  let left = 2;
  library.ibv_get_async_event = (context, address) => {
    const view = viewAt(address, ibvAsyncEvent.size);
    writePointer(view, ibvAsyncEvent.at.element, handle);
    view.setInt32(ibvAsyncEvent.at.event_type, type, true);
    return left-- > 0 ? 0 : -1;
  };
  // To acknowledge what the kernel never sent would make the object's destruction hang.
  library.ibv_ack_async_event = () => undefined;
  try {
    ia.device.asyncEvents.read();
  } finally {
    Object.assign(library, real);
  }
}

/** Gives the type of each asynchronous event that is queued, and the name of what it is about. */
function takeReports(ia, objects) {
  const reports = [];
  ia.asyncDispatcher.drain(({ type, dispatcher, queue, endpoint }) => {
    const subject = dispatcher ?? queue ?? endpoint;
    reports.push([type, Object.keys(objects).find((name) => objects[name] === subject)]);
  });
  return reports;
}

const failures = onEach(['rxe0', 'siw0'], {
  async 'a completion queue that overflows says so, and breaks only its endpoints'({ ia, pz }) {
    const receives = ia.createEventDispatcher({ streams: ['dto'] });
    const [, victim] = await connectedPair(pz, {}, { receives });
    const bystanders = await connectedPair(pz);
    const receive = failureOf(victim.receive(pz.allocate(8)));
    inject(ia, AsyncEventType.IBV_EVENT_CQ_ERR, receives.completionQueue.natives[0]);
    assert.equal(await victim.closed, 'broken');
    assert.equal((await receive).status, 'flushed');
    assert.match((await receive).cause.message, /completion queue overflowed/);
    assert.deepEqual(takeReports(ia, { receives, victim }), [
      ['dispatcher-overflow', 'receives'],
      ['endpoint-broken', 'victim'],
    ]);
    await exchange(pz, bystanders);
  },

  async 'a shared queue that fails says so, and breaks only its endpoints'({ ia, pz }) {
    const receives = ia.createEventDispatcher({ streams: ['dto'] });
    const sharedQueue = pz.createSharedReceiveQueue();
    const [, victim] = await connectedPair(pz, {}, { receives, sharedQueue });
    const bystanders = await connectedPair(pz);
    inject(ia, AsyncEventType.IBV_EVENT_SRQ_ERR, sharedQueue.native);
    assert.equal(await victim.closed, 'broken');
    assert.deepEqual(takeReports(ia, { sharedQueue, victim }), [
      ['shared-queue-failed', 'sharedQueue'],
      ['endpoint-broken', 'victim'],
    ]);
    await exchange(pz, bystanders);
  },
});

/** Blocks, so that no completion is polled, until the peer's NAK has failed the queue pair. */
function awaitNak({ native }) {
  while (!native.failed);
}

const injectDisconnect = ({ connection }) =>
  connection.handle({ type: CmEventType.RDMA_CM_EVENT_DISCONNECTED });

const overtakenNaks = onEach(['rxe0'], {
  async 'a request gets the NAK that a disconnect has overtaken'({ pz }) {
    const [client, server] = await connectedPair(pz);
    const short = pz.allocate(4);
    const send = failureOf(client.send(pz.allocate(8)));
    injectDisconnect(client.queues.queuePair);
    void failureOf(server.receive(short));
    awaitNak(client.queues.queuePair);
    assert.equal((await send).status, 'remote-responder');
    assert.equal(await client.closed, 'broken');
  },

  async 'a NAK that is handled while a disconnect stops the queue pair breaks it'({ pz }) {
    const [client, server] = await connectedPair(pz);
    const { queuePair } = client.queues;
    void failureOf(server.receive(pz.allocate(4)));
    const send = failureOf(client.send(pz.allocate(8)));
    awaitNak(queuePair);
    // Hides the failure until the queue pair has been stopped.
    const { owner } = queuePair.connection;
    const { pollDevice } = owner;
    owner.pollDevice = () => queuePair.native.stopped && pollDevice();
    owner.hasRequests = () => false;
    Object.defineProperty(queuePair.native, 'failed', { value: false });
    injectDisconnect(queuePair);
    assert.equal((await send).status, 'remote-responder');
    assert.equal(await client.closed, 'broken');
  },
});

export default { ...failures, ...overtakenNaks };
