import { readFileSync } from 'node:fs';
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { decodeHello, encodeHello } from '../../dist/cli/perf/hello.js';
import { STYLES, TESTS } from '../../dist/cli/perf/plan.js';
import { until } from '../helpers.js';
import { fails, start, succeeds } from './programs.js';

const FOR_EVER = ['--iterations', 100_000_000, '--style', 'promise'];

const perf = (t, ...args) => start(t, 'cli/main.js', ['perf', ...args]);

async function startServer(t, ...name) {
  const server = perf(t, ...name, '--server', '--port', 0);
  const [, port] = await server.prints(/Listening on 127.0.0.1:(\d+)/);
  return { ...server, port: Number(port), at: ['127.0.0.1', '--port', port] };
}

function openZone(t) {
  const adapter = openAdapter('soft');
  t.teardown(() => adapter.close());
  return adapter.createProtectionZone();
}

function procFile(pid, name) {
  try {
    return readFileSync(`/proc/${pid}/${name}`, 'utf8');
  } catch {
    return '';
  }
}

/** A server stops listening once it has accepted its client. */
function isListening(port) {
  const hex = port.toString(16).toUpperCase().padStart(4, '0');
  return procFile('self', 'net/tcp').includes(`:${hex} 00000000:0000 0A`);
}

for (const name of TESTS) {
  for (const style of STYLES) {
    test.serial(`${name} runs both ends in the ${style} style`, async (t) => {
      // Neither number is round, and 1501 sends need more than one grant of credit.
      const size = name.startsWith('atomic') ? 8 : 1001;
      const iterations = name.endsWith('-lat') ? 51 : 1501;
      const flags = ['--style', style, '--size', size, '--iterations', iterations, '--json'];
      const result = JSON.parse(await succeeds(t, perf(t, name, ...flags, '--warm-up', 10)));
      t.like(result, { test: name, style, size, iterations, adapter: 'soft' });
      t.regex(result.link, /^(tcp|shm)$/);
      if (name.endsWith('-lat')) {
        const times = ['min', 'p50', 'p99', 'p999', 'max'].map((key) => result[`${key}Micros`]);
        t.true(times.every((time, index) => time > 0 && time >= (times[index - 1] ?? 0)));
      } else {
        t.true(result.messagesPerSecond > 0);
        t.is(result.mebibytesPerSecond, (result.messagesPerSecond * size) / 2 ** 20);
      }
    });
  }
}

for (const [flags, expected] of [
  ['send-bw -b -q 2 -t 1 -s 2K', { bidirectional: true, endpoints: 2, depth: 1, size: 2048 }],
  ['write-bw -b -t 5 --style stream', { bidirectional: true, depth: 5, size: 65536 }],
  ['read-bw -q 3 -t 300 --style promise', { endpoints: 3, depth: 300 }],
  ['atomic-rate -b -q 2 -A compare-swap', { atomic: 'compare-swap', endpoints: 2 }],
  ['atomic-rate -A compare-swap -t 3 --style promise', { atomic: 'compare-swap', depth: 3 }],
]) {
  test.serial(`perf ${flags} runs`, async (t) => {
    const run = perf(t, ...flags.split(' '), '-n', 1001, '--warm-up', 10, '--json');
    t.like(JSON.parse(await succeeds(t, run)), { ...expected, iterations: 1001 });
  });
}

test.serial('-a prints a row for each power of two, from one server', async (t) => {
  const server = await startServer(t, 'write-lat');
  const flags = ['-a', '-n', 2, '--warm-up', 1, '--style', 'stream'];
  const table = await succeeds(t, perf(t, 'write-lat', ...server.at, ...flags));
  const sizes = [...table.matchAll(/│ stream │ ([\d,]+)/g)].map(([, n]) => +n.replaceAll(',', ''));
  t.deepEqual(
    sizes,
    Array.from({ length: 23 }, (_, index) => 2 << index),
  );
  await succeeds(t, server);
});

test.serial('-D keeps a run going, however few iterations the warm-up suggests', async (t) => {
  const flags = ['-D', 0.5, '--warm-up', 1, '--json'];
  const result = JSON.parse(await succeeds(t, perf(t, 'send-rate', ...flags)));
  // The rate counts only the time inside the rounds, which is nearly all of the run.
  t.true(result.iterations / result.messagesPerSecond > 0.25, JSON.stringify(result));
});

test.serial('a server with no test serves one client after another, a lost one too', async (t) => {
  const server = await startServer(t);
  const client = (...args) => perf(t, ...args, ...server.at, '-n', 10, '--warm-up', 1);
  await succeeds(t, client('send-lat'));

  const zone = openZone(t);
  const memory = zone.allocate(3 * 4096, { access: ['remote-read'] }).remote();
  const plan = { test: 'send-rate', style: 'stream', size: 8, endpoints: 2 };
  const halfway = zone.createEndpoint();
  await halfway.connect({ port: server.port, privateData: encodeHello(plan, memory) });
  halfway.close();
  await server.prints(/Lost 127.0.0.1/);

  // Each waits while the other connects or is measured.
  await Promise.all(
    [client('read-bw', '-b', '-q', 8), client('atomic-rate', '-q', 8)].map((c) => succeeds(t, c)),
  );
  server.child.kill('SIGTERM');
  await succeeds(t, server);
});

for (const signal of ['SIGINT', 'SIGTERM']) {
  test.serial(`a server that waits for its one client does not succeed on ${signal}`, async (t) => {
    const { child, ended } = await startServer(t, 'send-lat');
    child.kill(signal);
    await ended;
    t.is(child.signalCode, signal);
  });
}

test.serial('a server with no test listens on localhost', async (t) => {
  t.true((await startServer(t, 'localhost')).port > 0);
});

test.serial("-A reaches the server, which starts half of -b's operations", async (t) => {
  const listener = openZone(t).adapter.listen();
  perf(t, 'atomic-rate', '127.0.0.1', '--port', listener.port, '-b', '-A', 'compare-swap');
  const { privateData } = await firstValueFrom(listener.requests$);
  t.like(decodeHello(privateData).plan, { atomic: 'compare-swap', bidirectional: true });
});

test.serial('a server refuses what it cannot serve, and goes on to the next client', async (t) => {
  const server = await startServer(t, 'send-lat');
  await fails(
    t,
    perf(t, 'read-bw', ...server.at),
    /refused: the server runs send-lat, not read-bw/,
  );

  const zone = openZone(t);
  const memory = zone.allocate(64, { access: ['remote-read'] }).remote();
  const hello = (size, more) =>
    encodeHello({ test: 'send-lat', style: 'poll', size, ...more }, memory);
  for (const [privateData, reason] of [
    [Buffer.from('hello there'), /not udapl perf/],
    [hello(8).fill(3, 4, 5), /version 3 is not version 1 or 2/],
    [hello(8).fill(2, 4, 5), /malformed/],
    [hello(8, { endpoints: 0 }), /number of endpoints must be/],
    [hello(8, { endpoints: 2 }), /takes no -b, -q or -t/],
    [hello(8).fill(99, 5, 6), /malformed/],
    [hello(8).subarray(0, 10), /malformed/],
    [hello(2 ** 31), /size must be from 1 to/],
    [hello(8), /memory does not match/],
  ]) {
    const connecting = zone.createEndpoint().connect({ port: server.port, privateData });
    const error = await t.throwsAsync(connecting, { code: 'DAT_CONNECTION_EVENT_PEER_REJECTED' });
    t.regex(Buffer.from(error.privateData).toString(), reason);
  }

  const client = perf(t, 'send-lat', ...server.at, '--iterations', 10, '--style', 'stream');
  t.regex(await succeeds(t, client), /p50 µs[^]*send-lat │ soft/);
  await succeeds(t, server);
  await fails(t, perf(t, 'send-lat', ...server.at), /was refused/);
});

test.serial("a server's refusal stays text", async (t) => {
  const listener = openZone(t).adapter.listen();
  listener.requests$.subscribe((request) =>
    request.reject({ privateData: Buffer.from('\x1b[2J\nno') }),
  );
  await fails(t, perf(t, 'send-lat', '127.0.0.1', '--port', listener.port), /\\u001b\[2J\\u000ano/);
});

test.serial('wrong bytes fail the run', async (t) => {
  const zone = openZone(t);
  const listener = zone.adapter.listen();
  const client = perf(t, 'read-lat', '127.0.0.1', '--port', listener.port, '--style', 'promise');
  const request = await firstValueFrom(listener.requests$);
  const zeros = zone.allocate(3 * 4096, { access: ['remote-read'] }).remote();
  const privateData = encodeHello({ test: 'read-lat', style: 'promise', size: 8 }, zeros);
  await request.accept(zone.createEndpoint(), { privateData });
  await fails(t, client, /bytes that arrived differ/);
});

for (const style of STYLES) {
  for (const [victim, survivor] of [
    ['server', 'client'],
    ['client', 'server'],
  ]) {
    test.serial(`a killed ${victim} fails the ${survivor} in the ${style} style`, async (t) => {
      const server = await startServer(t, 'write-lat');
      const client = perf(t, 'write-lat', ...server.at, ...FOR_EVER, '--style', style);
      await until(() => !isListening(server.port), 50);
      const ends = { server, client };
      ends[victim].child.kill('SIGKILL');
      await fails(t, ends[survivor], /went away|The connection with/);
    });
  }
}

test.serial('--cpus pins both ends, and the server dies with the command', async (t) => {
  const allowed = (pid) => /Cpus_allowed_list:\s*(\S+)/.exec(procFile(pid, 'status'))?.[1];
  const cpus = allowed('self').split(/\D/);
  const { child } = perf(t, 'send-lat', '--cpus', `${cpus[0]},${cpus.at(-1)}`, ...FOR_EVER);
  const server = () => procFile(child.pid, `task/${child.pid}/children`).trim();
  const isServer = () => server() !== '' && procFile(server(), 'cmdline').includes('--server');
  await until(() => isServer() && allowed(server()) === cpus.at(-1), 50);
  t.is(allowed(child.pid), cpus[0]);
  const pid = server();
  child.kill('SIGKILL');
  await until(() => procFile(pid, 'cmdline') === '', 50);
});

for (const [args, cause] of [
  ['lat', /Allowed choices are send-lat/],
  ['', /Name a test/],
  ['send-lat -b', /takes no -b, -q or -t/],
  ['atomic-lat -s 16', /has 8 bytes/],
  ['send-bw -A fetch-add', /for the atomic tests/],
  ['send-bw -a -s 8', /cannot be used with/],
  ['send-bw -D 1 -n 8', /cannot be used with/],
  ['send-bw -D 0', /number of seconds/],
  ['send-bw -q 2 -s 256M', /size on 2 endpoints must be from 1 to 134217728/],
  ['send-lat --size 0', /whole number from 1 to/],
  ['send-lat --iterations 1e3', /whole number from 1 to/],
  ['send-lat --warm-up 0', /whole number from 1 to/],
  ['send-lat --style fast', /Allowed choices are poll/],
  ['send-lat --cpus 0', /two processors/],
  ['send-lat --cpus 99999,0', /Processor 99999 does not exist/],
  ['send-lat --adapter nothing', /No adapter answers to "nothing"/],
]) {
  test.serial(`perf ${args} is refused`, (t) =>
    fails(t, perf(t, ...(args.match(/\S+/g) ?? [])), cause),
  );
}

test.serial("the local server's failure is the command's", async (t) => {
  const { port } = openZone(t).adapter.listen();
  await fails(t, perf(t, 'send-lat', '--port', port), /The server failed: .*in use/);
});
