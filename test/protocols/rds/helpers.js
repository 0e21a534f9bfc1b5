/** Sockets, faults and waiting, for the tests of RDS. */
import { spawn } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { subscribe } from 'node:diagnostics_channel';
import { on, once } from 'node:events';
import { configure, createSocket, info } from 'udapl/rds';
import { breakEndpoint } from 'udapl/testing';
import { pattern as plainPattern } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';

export const KIB = 1 << 10;
export const MIB = 1 << 20;
export const ALL_LINKS = ['shm', 'tcp'];
/** The links on which a test is repeated. */
export const LINKS = quickOrFull(['shm'], ALL_LINKS);

/** Wraps ava's `test`, for the cases that start processes or wait long: the quick run omits them. */
export const inFullMatrix = (test) => quickOrFull(() => undefined, test);

/** A loopback address that nobody else is likely to be using. */
export const freshAddress = () => `127.${randomInt(1, 255)}.${randomInt(256)}.${randomInt(1, 255)}`;

/** A socket that closes with the test. By default it has its own service port and links. */
export async function bound(t, { address = '127.0.0.1', port, link, ...options } = {}) {
  const adapterOptions = link && { links: [link] };
  const socket = createSocket({ adapter: 'soft', servicePort: 0, adapterOptions, ...options });
  t.teardown(() => socket.close());
  await socket.bind({ address, port });
  return socket;
}

export const pair = async (t, options) => [await bound(t, options), await bound(t, options)];

/** Another socket of the same address and service port, which shares its connections. */
export function beside(t, socket, options) {
  const { address, servicePort } = socket.address();
  return bound(t, { address, servicePort, ...options });
}

/** The address of a socket that has closed, for a peer that is not there. */
export async function vacant(t) {
  const socket = await bound(t, { address: freshAddress() });
  const address = socket.address();
  socket.close();
  return address;
}

/** Changes tunables until the test ends. */
export function tune(t, changes) {
  const before = configure();
  t.teardown(() => configure(before));
  configure(changes);
}

/** Returns a function that tells how far the counters have risen since this call. */
export function counting() {
  const before = info().counters;
  return () =>
    Object.fromEntries(
      Object.entries(info().counters).map(([name, count]) => [name, count - before[name]]),
    );
}

const isAt = (place, { address, servicePort }) =>
  place.address === address && place.servicePort === servicePort;

export const connectionsOf = (socket) =>
  info().connections.filter(({ local }) => isAt(local, socket.address()));

export const deviceOf = (socket) => info().devices.find((each) => isAt(each, socket.address()));

export const socketInfo = (socket) =>
  info().sockets.find(
    (each) => isAt(each, socket.address()) && each.port === socket.address().port,
  );

/** As a Buffer, which is what a socket receives. */
export const pattern = (length, seed) => Buffer.from(plainPattern(length, seed).buffer);

export function numbered(number, length = 4) {
  const bytes = Buffer.alloc(length);
  bytes.writeUInt32BE(number);
  return bytes;
}

export const numberOf = ({ data }) => data.readUInt32BE();

export async function take(socket, count) {
  const messages = [];
  while (messages.length < count) messages.push(await socket.receive());
  return messages;
}

const resources = new Set();
subscribe('udapl:open', ({ resource }) => resources.add(resource));
subscribe('udapl:close', ({ resource }) => resources.delete(resource));

/** The open DAT objects of one kind, which is how a test gets at what lies under the sockets. */
export const opened = (kind) => [...resources].filter((resource) => resource.kind === kind);

export const links = () => opened('endpoint').filter(({ state }) => state === 'connected');

/** Breaks every link of this process. */
export function cutLinks() {
  for (const endpoint of links()) breakEndpoint(endpoint);
}

/** Sockets with the same address and adapter options share it. */
export function adapterOf(socket) {
  const { address, servicePort } = socket.address();
  return opened('service-point').find(
    (each) => each.address === address && each.port === servicePort,
  ).adapter;
}

export { detach } from '../../hostile.js';

/** Sends until the port is congested, and returns the number of messages that were accepted. */
export async function congest(sender, to) {
  let count = 0;
  for (; sender.trySend(numbered(count, KIB), to); count++) await sender.flush();
  return count;
}

/** Runs a module in a process of its own. `next()` resolves with the next message that it sends. */
export function program(t, source, flags = []) {
  const child = spawn(process.execPath, [...flags, '--input-type=module', '-e', source], {
    cwd: new URL('../../..', import.meta.url),
    // The test's own socket chooses the link.
    env: { ...process.env, UDAPL_ADAPTER: 'soft', UDAPL_LINKS: undefined },
    stdio: ['ignore', 'ignore', 'pipe', 'ipc'],
  });
  t.teardown(() => child.kill('SIGKILL'));
  let stderr = '';
  child.stderr.setEncoding('utf8').on('data', (text) => (stderr += text));
  const ended = once(child, 'close').then(([status]) => ({ status, stderr }));
  const messages = on(child, 'message');
  const next = async () => {
    const { value } = await Promise.race([messages.next(), ended]);
    if (value === undefined) throw new Error(`The program ended: ${stderr}`);
    return value[0];
  };
  return { child, ended, next };
}
