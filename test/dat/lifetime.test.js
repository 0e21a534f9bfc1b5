/** What keeps a process alive, how threads end, and `for await` over a service point. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { injectFault } from 'udapl/testing';
import { failureOf, until } from '../helpers.js';
import { fullMatrix, quickOrFull } from '../matrix.js';
import { ENDINGS } from './endings.js';
import { open, runProgram } from './helpers.js';

const DONE = { done: true, value: undefined };
const INVALID_STATE = { code: 'DAT_INVALID_STATE' };

const allBut = (usual, outcomes) =>
  Object.fromEntries(Object.entries(outcomes).filter(([, outcome]) => outcome !== usual));

const RUNS = ['shm adaptive', 'shm busy', 'shm interrupt', 'tcp adaptive', 'tcp busy'];
for (const run of quickOrFull(['shm adaptive'], RUNS)) {
  test(`only promises and referenced objects keep the process alive: ${run}`, async (t) => {
    const { status, stdout, stderr } = await runProgram('lifetime', run.split(' '));
    t.deepEqual({ status, stderr }, { status: 0, stderr: '' });
    const { ends, lives } = JSON.parse(stdout);
    t.deepEqual(allBut('ends', ends), {});
    t.deepEqual(allBut('lives', lives), {
      // That situation chains a promise of its own, whose rejection is the program's to handle.
      'the completion of a timeout': 'lives, DAT_DTO_ERR_FLUSHED unhandled',
    });
  });
}

test('unreferenced objects go on working, and their process ends with connections up', async (t) => {
  const program = fileURLToPath(new URL('programs/unreferenced-server.js', import.meta.url));
  const server = spawn(process.execPath, [program], { stdio: ['pipe', 'pipe', 'inherit'] });
  t.teardown(() => server.kill('SIGKILL'));
  const port = Number(await once(server.stdout, 'data'));
  for (const link of ['shm', 'tcp']) {
    const { pz } = open(t, { links: [link] });
    const ep = pz.createEndpoint();
    const sink = pz.allocate(link.length);
    await ep.connect({ port });
    await Promise.all([ep.receive(sink), ep.send(pz.register(Buffer.from(link)))]);
    t.is(Buffer.from(sink.bytes).toString(), link);
  }
  server.stdin.end();
  t.deepEqual(await once(server, 'exit'), [0, null]);
});

const QUICK_ENDINGS = ['shm main process.exit()', 'tcp worker terminate()'];

for (const link of ['shm', 'tcp']) {
  const env = { UDAPL_ADAPTER: 'soft', UDAPL_LINKS: link };
  for (const [thread, how, expected] of ENDINGS) {
    if (!fullMatrix && !QUICK_ENDINGS.includes(`${link} ${thread} ${how}`)) continue;
    test(`${link}: a ${thread} thread ends cleanly by ${how}`, async (t) => {
      const result = await runProgram('ending', [thread, how], { env });
      t.like(result, expected, result.stderr);
    });
  }
}

test('ref and unref return their object, open or closed', (t) => {
  const { ia, pz } = open(t);
  const objects = [
    ia.createEventDispatcher(),
    ia.createNotificationObject(),
    ia.listen(),
    pz.createEndpoint(),
    ia,
  ];
  for (const object of objects) {
    t.true(object.unref() === object && object.ref() === object, object.kind);
    object.close();
    t.true(object.unref() === object && object.ref() === object, object.kind);
  }
});

/** Starts to connect, with one byte of private data. Resolves with the reason for the failure. */
function dial(pz, { port }, id) {
  const attempt = pz.createEndpoint().connect({ port, privateData: Uint8Array.of(id) });
  return failureOf(attempt).then(({ reason }) => reason);
}

const untilRequests = (ia, count) => until(() => ia.resources()['connection-request'] === count);

test("a service point's local is the address that its peers see", async (t) => {
  const { ia, pz } = open(t);
  const point = ia.listen({ host: '127.0.0.2', createEndpoints: { zone: pz } });
  t.deepEqual(point.local, { address: '127.0.0.2', port: point.port });
  point.requests$.subscribe((request) => request.accept());
  const ep = pz.createEndpoint();
  await ep.connect({ host: point.local.address, port: point.local.port });
  point.close();
  t.deepEqual(ep.remote, point.local);
});

test('a loop takes requests in order, and leaving it closes and loses nothing', async (t) => {
  const { ia, pz } = open(t);
  const point = ia.listen();
  for (const id of [1, 2, 3]) {
    void dial(pz, point, id);
    await untilRequests(ia, id);
  }
  const ids = [];
  for await (const request of point) {
    ids.push(request.privateData[0]);
    break;
  }
  ids.push((await firstValueFrom(point.requests$)).privateData[0]);
  for await (const request of point[Symbol.asyncIterator]()) {
    if (ids.push(request.privateData[0]) === 3) void dial(pz, point, 4);
    else point.close();
  }
  t.deepEqual(ids, [1, 2, 3, 4]);
});

test('loops share the requests, the longest waiting first', async (t) => {
  const { ia, pz } = open(t);
  const point = ia.listen();
  const results = [0, 1].map(() => point[Symbol.asyncIterator]().next());
  for (const [id, result] of results.entries()) {
    void dial(pz, point, id);
    t.is((await result).value.privateData[0], id);
  }
});

const LOOP_ENDINGS = {
  'the service point closes': (point) => point.close(),
  'its adapter closes': (point) => point.adapter.close(),
  'its device is removed': (point) => injectFault(point.adapter, 'device-removed'),
};

for (const [name, end] of Object.entries(LOOP_ENDINGS)) {
  test(`a waiting loop ends when ${name}, and a later one at once`, async (t) => {
    const point = open(t).ia.listen();
    const waiting = point[Symbol.asyncIterator]().next();
    end(point);
    t.deepEqual(await waiting, DONE);
    t.deepEqual(await point[Symbol.asyncIterator]().next(), DONE);
  });
}

test('requests that a loop has not taken are rejected by a close', async (t) => {
  const { ia, pz } = open(t);
  const point = ia.listen();
  const iterator = point[Symbol.asyncIterator]();
  const reason = dial(pz, point, 1);
  await untilRequests(ia, 1);
  point.close();
  t.deepEqual(await iterator.next(), DONE);
  t.is(await reason, 'peer-rejected');
});

test('a loop is refused while the requests go to a subscriber or a dispatcher', async (t) => {
  const { ia } = open(t);
  const point = ia.listen();
  point.requests$.subscribe();
  await t.throwsAsync(point[Symbol.asyncIterator]().next(), INVALID_STATE);
  const other = ia.listen({ requests: ia.createEventDispatcher() });
  t.throws(() => other[Symbol.asyncIterator](), INVALID_STATE);
});

test("an ended worker's own buffers are unmapped, and those that a user has seen are not", async (t) => {
  const stdout = 'terminated: closed,open\nfinished: closed,open';
  t.deepEqual(await runProgram('worker-addresses'), { status: 0, stdout, stderr: '' });
});
