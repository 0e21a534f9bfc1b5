/** Programs that checks run in another process or thread. Each prints or posts JSON values. */
import assert from 'node:assert/strict';
import { isMainThread, parentPort } from 'node:worker_threads';
import { listAdapters, openAdapter } from 'udapl';
import { connectedPair } from './support.js';

const NOBODY = 65534;

const report = (value) =>
  isMainThread ? console.log(JSON.stringify(value)) : parentPort.postMessage(value);

function attempt(action) {
  try {
    action();
    return 'succeeded';
  } catch ({ code, message }) {
    return { code, message };
  }
}

const PROGRAMS = {
  /** Accepts every request and holds one of each kind of object, until it is ended by force. */
  server(name) {
    const ia = openAdapter(name);
    const pz = ia.createProtectionZone();
    const lmr = pz.allocate(4096);
    const receives = ia.createEventDispatcher();
    const sharedQueue = pz.createSharedReceiveQueue();
    sharedQueue.postReceive(lmr);
    receives.events$.subscribe(
      ({ status }) => status === 'success' && sharedQueue.postReceive(lmr),
    );
    const point = ia.listen();
    point.requests$.subscribe(async (request) => {
      const endpoint = pz.createEndpoint({ receives, sharedQueue });
      await request.accept(endpoint);
      if (ia.attributes.windows) await pz.createRemoteRegion({ endpoint }).bind(endpoint, lmr);
    });
    report(point.port);
  },

  /**
   * Accepts every request and prints a region for it, until it is ended by force. The kernel frees a
   * process's newest objects first, so the region is registered after its queue pair, and the
   * regions between the two lengthen the time for which only the queue pair is left.
   */
  target(name) {
    const ia = openAdapter(name);
    const pz = ia.createProtectionZone();
    const access = ['remote-read', 'remote-write'];
    if (ia.attributes.atomics) access.push('remote-atomic');
    const point = ia.listen();
    point.requests$.subscribe(async (request) => {
      await request.accept(pz.createEndpoint());
      for (let i = 0; i < 200; i++) pz.register(Buffer.alloc(8));
      report([...pz.register(Buffer.alloc(8), { access }).remote().encode()]);
    });
    report(point.port);
  },

  /** Connects `count` times. Each time it sends as soon as it can, and checks the echo. */
  async echoClient(name, host, port, count) {
    const ia = openAdapter(name);
    const pz = ia.createProtectionZone();
    const [sent, echo] = [pz.allocate(8), pz.allocate(8)];
    for (let i = 1; i <= count; i++) {
      sent.bytes.fill(i);
      const endpoint = pz.createEndpoint();
      const received = endpoint.receive(echo);
      await endpoint.connect({ host, port: Number(port) });
      await Promise.all([endpoint.send(sent), received]);
      assert.deepEqual(echo.bytes, sent.bytes);
      endpoint.close();
    }
    ia.close();
  },

  unprivileged() {
    const pz = openAdapter('rxe0').createProtectionZone();
    process.setuid(NOBODY);
    report({
      large: attempt(() => pz.allocate(16 << 20)),
      small: attempt(() => pz.allocate(4096)),
      adapters: listAdapters(),
      open: attempt(() => openAdapter('siw0')),
    });
  },

  async largeRead() {
    // The kernel refuses siw's doorbell if the user has changed since the device was opened.
    listAdapters();
    process.setuid(NOBODY);
    const ia = openAdapter('siw0');
    const pz = ia.createProtectionZone();
    const [client] = await connectedPair(pz);
    const [source, sink] = [pz.allocate(4, { access: ['remote-read'] }), pz.allocate(5 << 20)];
    source.bytes.fill(7);
    await client.read(sink.segment(0, 4), source.remote());
    report([...sink.bytes.subarray(0, 5)]);
    ia.close();
  },

  list() {
    report({ adapters: listAdapters() });
  },
};

const [name, ...args] = process.argv.slice(2);
PROGRAMS[name](...args);
