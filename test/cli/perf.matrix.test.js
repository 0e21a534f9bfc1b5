import { readFileSync } from 'node:fs';
import test from 'ava';
import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { encodeHello, STYLES, TESTS } from '../../dist/cli/perf/plan.js';
import { until } from '../helpers.js';
import { fails, start, succeeds } from './programs.js';

const FOR_EVER = ['--iterations', 100_000_000, '--style', 'promise'];

const perf = (t, ...args) => start(t, 'cli/main.js', ['perf', ...args]);

async function startServer(t, name) {
  const server = perf(t, name, '--server', '--port', 0);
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
      const size = 1001;
      const iterations = name.endsWith('-lat') ? 51 : 1501;
      const flags = ['--style', style, '--size', size, '--iterations', iterations, '--json'];
      const result = JSON.parse(await succeeds(t, perf(t, name, ...flags, '--warm-up', 10)));
      t.like(result, { test: name, style, size, iterations, adapter: 'soft' });
      t.regex(result.link, /^(tcp|shm)$/);
      if (name.endsWith('-lat'))
        t.true(result.p50Micros > 0 && result.p50Micros <= result.p99Micros);
      else {
        t.true(result.messagesPerSecond > 0);
        t.is(result.mebibytesPerSecond, (result.messagesPerSecond * size) / 2 ** 20);
      }
    });
  }
}

test.serial('a server refuses what it cannot serve, and goes on to the next client', async (t) => {
  const server = await startServer(t, 'send-lat');
  await fails(
    t,
    perf(t, 'read-bw', ...server.at),
    /refused: the server runs send-lat, not read-bw/,
  );

  const zone = openZone(t);
  const memory = zone.allocate(64, { access: ['remote-read'] }).remote();
  const hello = (size) => encodeHello({ test: 'send-lat', style: 'poll', size }, memory);
  for (const [privateData, reason] of [
    [Buffer.from('hello there'), /not udapl perf/],
    [hello(8).fill(2, 4, 5), /version 2 is not version 1/],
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
  ['send-lat --size 0', /whole number from 1 to/],
  ['send-lat --iterations 1e3', /whole number from 1 to/],
  ['send-lat --warm-up 0', /whole number from 1 to/],
  ['send-lat --style fast', /Allowed choices are poll/],
  ['send-lat --cpus 0', /two processors/],
  ['send-lat --cpus 99999,0', /Processor 99999 does not exist/],
  ['send-lat --adapter nothing', /No adapter answers to "nothing"/],
]) {
  test.serial(`perf ${args} is refused`, (t) => fails(t, perf(t, ...args.split(' ')), cause));
}

test.serial("the local server's failure is the command's", async (t) => {
  const { port } = openZone(t).adapter.listen();
  await fails(t, perf(t, 'send-lat', '--port', port), /The server failed: .*in use/);
});
