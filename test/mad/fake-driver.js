/** Stands in for libibumad, to provoke what neither ibsim nor a kernel will do on demand. */
import { MadDevice } from '../../dist/mad/device.js';
import { SystemError } from '../../dist/support/system-error.js';

const infoOf = (number) => ({ number, guid: '', lid: 1, state: 'active', subnetManagement: true });

/**
 * `log` lists what was opened and freed, and `fails(entry)` chooses the steps that throw.
 * `respond(sent)` may return a reply to each datagram.
 */
export function fakeDriver({ ports = [1], fails = () => false, respond } = {}) {
  const log = [];
  const sent = [];
  const listeners = new Map();
  const record = (entry) => {
    if (fails(entry)) throw new SystemError(entry, 12);
    log.push(entry);
  };
  const deliver = (bytes, { port = ports[0], timedOut = false, from = { lid: 7 } } = {}) =>
    listeners.get(port).received({ bytes, timedOut, from });
  const driver = {
    list: () => [{ name: 'fake0', guid: '', ports: ports.map(infoOf) }],
    open(_device, port, listener) {
      record(`open ${port}`);
      listeners.set(port, listener);
      const classes = [];
      return {
        register(managementClass) {
          record(`register ${port}:${managementClass}`);
          return classes.push(managementClass) - 1;
        },
        unregister: (agent) => record(`unregister ${port}:${classes[agent]}`),
        send(_agent, to, bytes) {
          if (fails('send')) throw new SystemError('umad_send', 22);
          sent.push({ port, to, bytes: Buffer.from(bytes) });
          const reply = respond?.(sent.at(-1));
          if (reply !== undefined) queueMicrotask(() => deliver(reply, { port }));
        },
        close: () => record(`close ${port}`),
      };
    },
  };
  return { log, sent, listeners, deliver, open: () => new MadDevice(driver) };
}

/** An open device on a fake driver, which closes when the test ends. */
export function setUp(t, options) {
  const fake = fakeDriver(options);
  const device = fake.open();
  t.teardown(() => device.close());
  return { ...fake, device, port: device.port() };
}

/** A reply to these bytes, with the top of the transaction id changed as the kernel does. */
export function replyTo({ bytes }, { status = 0, attribute = Buffer.alloc(0) } = {}) {
  const reply = Buffer.from(bytes);
  reply[3] = 0x81;
  reply.writeUInt16BE(status | (reply[1] === 0x81 ? 0x8000 : 0), 4);
  reply.writeUInt32BE(0xdeadbeef, 8);
  reply.fill(0, 64, 128).set(attribute, 64);
  return reply;
}

export function requestOf({ managementClass = 9, method = 1, attribute = 0 } = {}) {
  const bytes = Buffer.alloc(256);
  bytes.set([1, managementClass, 1, method]);
  bytes.writeBigUInt64BE(0x0102030405060708n, 8);
  bytes.writeUInt16BE(attribute, 16);
  return bytes;
}
