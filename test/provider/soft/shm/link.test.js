import { spawn } from 'node:child_process';
import { randomFillSync } from 'node:crypto';
import { once } from 'node:events';
import {
  closeSync,
  ftruncateSync,
  mkdtempSync,
  openSync,
  readdirSync,
  readFileSync,
  rmSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { openAdapter, RemoteSegment } from 'udapl';
import { peerHasClosed } from '../../../../dist/ffi/libc/unix-socket.js';
import { BASE_SIZE } from '../../../../dist/provider/soft/shm/connection-memory.js';
import { open } from '../../../dat/helpers.js';
import { connect, until } from '../../../helpers.js';
import { fullMatrix, quickOrFull } from '../../../matrix.js';
import {
  acceptNext,
  call,
  callSilently,
  closeDescriptor,
  CONNECTION_MEMORY_SIZE,
  createSealedFile,
  DIRECTORY_SIZE,
  GREETING,
} from './raw-peer.js';

const SIZE = 1 << 20;
const PEER = fileURLToPath(new URL('peer.js', import.meta.url));

/** Starts peer.js. `accept` returns its next connection, and the memory that it offers. */
function meet(t, role, { restriction, links, shell = '' } = {}) {
  const { ia, pz } = open(t, { links });
  const psp = ia.listen();
  const command = [process.execPath, PEER, role, psp.port, ...(restriction ? [restriction] : [])];
  const child = spawn('sh', ['-c', `${shell}\nexec "$@"`, 'sh', ...command], { stdio: 'inherit' });
  const exited = once(child, 'exit');
  t.teardown(() => (child.kill('SIGKILL'), exited));
  const accept = async (options) => {
    const died = exited.then(() => Promise.reject(new Error('The peer ended early')));
    const request = await Promise.race([firstValueFrom(psp.requests$), died]);
    const ep = pz.createEndpoint(options);
    await request.accept(ep);
    return { ep, remote: RemoteSegment.decode(request.privateData) };
  };
  return { ia, pz, child, exited, accept };
}

/** Moves a megabyte of user memory by every means, and returns the link that carried it. */
async function exchange(t, { pz, accept }) {
  const { ep, remote } = await accept();
  const [source, sink] = [0, 1].map(() => pz.register(new Uint8Array(SIZE)));
  const arrived = () => t.is(Buffer.compare(source.bytes, sink.bytes), 0);
  randomFillSync(source.bytes);
  await Promise.all([ep.send(source), ep.receive(sink)]);
  arrived();
  randomFillSync(source.bytes);
  await ep.write(source, remote);
  await ep.read(sink, remote);
  arrived();
  return ep.link;
}

test.serial('a peer of this user on this host is reached through shared memory', async (t) => {
  t.is(await exchange(t, meet(t, 'echo registered')), 'shm');
});

// The quick run leaves these to fallback.test.js, which needs no second process for a peer.
if (fullMatrix) {
  test.serial('it still is where process_vm_readv is forbidden', async (t) => {
    t.is(await exchange(t, meet(t, 'echo registered', { restriction: 'process_vm_readv' })), 'shm');
  });

  test.serial('it still is when a limit on file sizes stops the arena from growing', async (t) => {
    const blocks = (4.5 * 2 ** 20) / 512;
    t.is(await exchange(t, meet(t, 'echo allocated', { shell: `ulimit -f ${blocks}` })), 'shm');
  });

  test.serial('a process that may not make a memfd uses TCP', async (t) => {
    t.is(await exchange(t, meet(t, 'echo allocated', { restriction: 'memfd_create' })), 'tcp');
  });

  const asRoot = process.getuid() === 0 || process.env.CI ? test.serial : test.serial.skip;
  asRoot('another user is reached over TCP (needs root)', async (t) => {
    t.is(await exchange(t, meet(t, 'echo allocated', { restriction: 'another user' })), 'tcp');
  });
}

test.serial('writes, reads and atomics complete while the target computes', async (t) => {
  const { pz, accept, exited } = meet(t, 'compute');
  const { ep, remote } = await accept();
  const [source, sink, word] = [SIZE - 32, SIZE - 32, 8].map((size) => pz.allocate(size));
  const body = remote.slice(16, SIZE - 32);
  const counter = remote.slice(8, 8);
  while (word.bytes[0] === 0) await ep.read(word, remote);

  randomFillSync(source.bytes);
  await ep.write(source, body);
  await ep.read(sink, body);
  t.is(Buffer.compare(source.bytes, sink.bytes), 0);
  t.like(await ep.fetchAdd(word, counter, 5), { value: 0n });
  t.like(await ep.compareSwap(word, counter, 5, 9), { value: 5n });
  t.like(await ep.fetchAdd(word, counter, 0), { value: 9n });

  word.bytes.fill(1);
  await ep.write(word, remote.slice(SIZE - 8, 8));
  t.deepEqual(await exited, [0, null]);
});

const WRITABLE = { access: ['remote-write'] };

/** Each opens `memory` to the peer, and returns the remote segment and a function that revokes it. */
const REVOCATIONS = {
  "a region's close": ({ pz, memory }) => {
    const alias = pz.register(memory, WRITABLE);
    return [alias.remote(), () => alias.close()];
  },
  'an unbind': async ({ pz, ep, memory }) => {
    const rmr = pz.createRemoteRegion();
    return [await rmr.bind(ep, memory, WRITABLE), () => rmr.unbind(ep)];
  },
  "an endpoint's close": ({ pz, ep, memory }) => [
    pz.register(memory, WRITABLE).remote(),
    () => ep.close(),
  ],
};

for (const name of quickOrFull(["a region's close"], Object.keys(REVOCATIONS))) {
  test.serial(`no write lands after ${name}`, async (t) => {
    const { pz, accept } = meet(t, 'write');
    const memory = pz.allocate(SIZE);
    const note = pz.allocate(16);
    const { bytes } = memory;
    let { ep } = await accept();
    for (let round = 0; round < quickOrFull(4, 20); round++) {
      const [target, revoke] = await REVOCATIONS[name]({ pz, ep, memory });
      note.bytes.set(target.encode());
      await ep.send(note);
      await until(() => bytes[0] !== 0, 0);
      await revoke();
      // Clear the end first, since a copy that is still running would write there last.
      bytes.fill(0, SIZE - 4096).fill(0);
      ep.close();
      // The peer comes back only once it has stopped writing.
      ({ ep } = await accept());
      t.is(bytes.indexOf(0xff), -1);
    }
  });
}

for (const link of quickOrFull(['shm'], ['shm', 'tcp'])) {
  test.serial(
    `a peer killed in mid-transfer over ${link} breaks the connection once`,
    async (t) => {
      const { ia, pz, child, accept } = meet(t, 'stream', { links: [link] });
      const evd = ia.createEventDispatcher();
      const { ep } = await accept({ requests: evd, receives: evd, connection: evd });
      const sink = pz.allocate(SIZE);
      const note = pz.allocate(8);
      const seen = [];
      let posted = 0;
      const postReceive = () => ep.postReceive(sink, { cookie: posted++ });
      evd.events$.subscribe((event) => {
        seen.push(event);
        if (event.status === 'success') postReceive();
        if (seen.length === 20) child.kill('SIGKILL');
      });
      for (let i = 0; i < 4; i++) postReceive();
      // The peer posts no receive, so this one is still waiting at the end.
      ep.postSend(note, { cookie: 'waiting' });
      await ep.closed;
      const completed = () => seen.filter(({ type }) => type === 'completion');
      await until(() => completed().length > posted);

      const others = seen.filter(({ type }) => type !== 'completion').map(({ type }) => type);
      t.deepEqual(others, ['established', 'broken']);
      const receives = completed().filter(({ operation }) => operation === 'receive');
      t.deepEqual(
        receives.map(({ cookie, status }) => [cookie, status]),
        Array.from({ length: posted }, (_, i) => [i, i < posted - 4 ? 'success' : 'flushed']),
      );
      t.like(
        seen.find(({ cookie }) => cookie === 'waiting'),
        { status: 'flushed' },
      );
    },
  );
}

test.serial('the memory is in memfds, and none is left after a close', async (t) => {
  const maps = () => readFileSync('/proc/self/maps', 'utf8');
  const descriptors = readdirSync('/proc/self/fd').length;
  const ia = openAdapter('soft');
  const pz = ia.createProtectionZone();
  const a = pz.createEndpoint();
  const b = pz.createEndpoint();
  await connect(a, b);
  await Promise.all([a.send(pz.allocate(SIZE)), b.receive(pz.allocate(SIZE))]);
  t.regex(maps(), /memfd:udapl-mailbox/);
  t.notRegex(maps(), /\/dev\/shm/);
  ia.close();
  await setImmediate();
  t.notRegex(maps(), /memfd:udapl/);
  t.is(readdirSync('/proc/self/fd').length, descriptors);
});

function sealed(t, size) {
  const file = createSealedFile('test', size);
  t.teardown(() => closeDescriptor(file));
  return file;
}

function shrinkable(t, size) {
  const folder = mkdtempSync(join(tmpdir(), 'udapl-'));
  const file = openSync(join(folder, 'memory'), 'w+');
  ftruncateSync(file, size);
  t.teardown(() => (closeSync(file), rmSync(folder, { recursive: true })));
  return file;
}

const BAD_MEMORY = {
  'an arena that can shrink': (t) => [
    shrinkable(t, DIRECTORY_SIZE),
    sealed(t, CONNECTION_MEMORY_SIZE),
  ],
  'connection memory that can shrink': (t) => [
    sealed(t, DIRECTORY_SIZE),
    shrinkable(t, CONNECTION_MEMORY_SIZE),
  ],
  'too small an arena': (t) => [sealed(t, DIRECTORY_SIZE - 1), sealed(t, CONNECTION_MEMORY_SIZE)],
  'too little connection memory': (t) => [sealed(t, DIRECTORY_SIZE), sealed(t, BASE_SIZE - 1)],
};

for (const [name, descriptors] of Object.entries(BAD_MEMORY)) {
  test(`${name} fails the accept`, async (t) => {
    const { ia, pz } = open(t);
    const psp = ia.listen();
    const socket = call(psp, descriptors(t));
    await t.throwsAsync(acceptNext(psp, pz.createEndpoint()), { message: /not sealed/ });
    t.true(peerHasClosed(socket));
    closeDescriptor(socket);
  });
}

test('bad greetings and idle callers do not lock out a good client', async (t) => {
  const { ia, pz } = open(t);
  const psp = ia.listen();
  const files = [sealed(t, DIRECTORY_SIZE), sealed(t, CONNECTION_MEMORY_SIZE)];
  const future = Uint8Array.of(2, ...GREETING.subarray(1));
  const sockets = [
    call(psp, []),
    call(psp, files.slice(1)),
    call(psp, files, GREETING.subarray(0, 100)),
    call(psp, files, future),
    call(psp, files, Buffer.concat([GREETING, Buffer.alloc(1000)])),
  ];
  await until(() => sockets.every(peerHasClosed));
  for (let i = 0; i < 200; i++) sockets.push(callSilently(psp));
  t.teardown(() => sockets.forEach(closeDescriptor));
  const client = pz.createEndpoint();
  await Promise.all([client.connect({ port: psp.port }), acceptNext(psp, pz.createEndpoint())]);
  t.is(client.link, 'shm');
  t.true(peerHasClosed(sockets[5]), 'the oldest idle caller was dropped');
});
