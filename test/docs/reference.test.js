/** The manual's lists and numbers, against the code. */
import { execFile } from 'node:child_process';
import { join } from 'node:path';
import { promisify } from 'node:util';
import test from 'ava';
import { RemoteSegment } from 'udapl';
import { HANDSHAKE_MILLISECONDS, MAX_HANDSHAKES } from '../../dist/provider/sockets/acceptor.js';
import { CONNECTION_MEMORY_SIZE } from '../../dist/provider/soft/shm/connection-memory.js';
import { open, pair } from '../dat/helpers.js';
import { manifest, root } from '../package/entry-points.js';
import { read, statedLimits } from './markdown.js';

/** Asserts that there are names, and that the page has each as code. */
function assertNames(t, page, names) {
  const text = read(page);
  t.true(names.length > 1);
  const absent = names.filter((name) => !new RegExp(`\`'?${name}['\` ]`).test(text));
  t.deepEqual(absent, []);
}

/** The members of a union of strings, however it is laid out. */
function membersOf(path, type) {
  const [union] = new RegExp(`type ${type} =[^]*?';$`, 'm').exec(read(path));
  return [...union.matchAll(/[=|]\s+'([\w-]+)'/g)].map(([, member]) => member);
}

async function help(...command) {
  const args = [join(root, manifest.bin.udapl), ...command, '--help'];
  return (await promisify(execFile)(process.execPath, args)).stdout;
}

test('errors.md has every code, status, end reason and asynchronous event', (t) => {
  for (const type of ['DatErrorCode', 'CompletionStatus', 'EndReason']) {
    assertNames(t, 'docs/errors.md', membersOf('support/errors.ts', type));
  }
  assertNames(t, 'docs/errors.md', membersOf('provider/contract.ts', 'DeviceChange'));
  const [union] = /type AsyncEvent =[^]*?\n\n/.exec(read('dat/events/events.ts'));
  assertNames(t, 'docs/errors.md', union.match(/(?<=')[\w-]+(?=')/g));
});

test('concepts.md draws every state of an endpoint', (t) => {
  const [diagram] = /stateDiagram[^`]*/.exec(read('docs/concepts.md'));
  const states = membersOf('dat/connection/connection.ts', 'EndpointState');
  t.true(states.includes('connected'));
  t.deepEqual(
    states.filter((state) => !diagram.includes(state)),
    [],
  );
});

test('cli.md has every command, and the flags of those that it describes', async (t) => {
  const commands = (await help()).match(/(?<=^ {2})[a-z-]+(?= \[options\])/gm);
  assertNames(
    t,
    'docs/cli.md',
    commands.map((name) => `udapl ${name}`),
  );
  const flags = `${await help('info')}${await help('perf')}${await help('verify')}`.match(
    /(?<=^ {2}(?:-[^h], )?)--[a-z-]+/gm,
  );
  assertNames(t, 'docs/cli.md', flags);
});

test('limits.md has the attributes of soft, and the bounds of its links', (t) => {
  t.like(open(t).ia.attributes, statedLimits('soft'));
  const page = read('docs/limits.md');
  t.true(page.includes(`${MAX_HANDSHAKES} for each link, for ${HANDSHAKE_MILLISECONDS / 1000} s`));
  t.true(page.includes(`a mapping of ${CONNECTION_MEMORY_SIZE / 1024} KiB`));
});

test('each limit can be reached, and one more is refused by name', async (t) => {
  const { ia, pz, a } = await pair(t);
  const stated = statedLimits('soft');
  const endpointWith = (option) => (value) => pz.createEndpoint({ [option]: value });
  const limits = [
    [stated.maxQueueDepth, endpointWith('maxRequests')],
    [stated.maxQueueDepth, endpointWith('maxReceives')],
    [stated.maxSegments, endpointWith('maxSegments')],
    [stated.maxReadsIn, endpointWith('maxReadsIn')],
    [stated.maxReadsOut, endpointWith('maxReadsOut')],
    [stated.maxSharedQueueDepth, (maxReceives) => pz.createSharedReceiveQueue({ maxReceives })],
    [stated.maxDispatcherCapacity, (capacity) => ia.createEventDispatcher({ capacity })],
    [65_535, (backlog) => ia.listen({ backlog })],
    [ia.attributes.maxRegionSize, (size) => pz.allocate(size).close()],
    [2 ** 32 - 1, (length) => RemoteSegment.from({ address: 0, length, key: 1 }).encode()],
    [2 ** 31 - 1, (timeout) => a.ep.write([], a.lmr.remote(), { timeout })],
  ];
  for (const [limit, use] of limits) {
    await use(limit);
    const expected = { code: 'DAT_INVALID_PARAMETER', message: new RegExp(` to ${limit}\\b`) };
    await t.throwsAsync(async () => use(limit + 1), expected);
  }
  const tooLong = pz.allocate(stated.maxMessageSize + 1);
  t.throws(() => a.ep.postSend(tooLong), { code: 'DAT_LENGTH_ERROR' });
  t.is(ia.asyncDispatcher.capacity, 256);
});
