/** The heap and the external memory of a server and a client, each in a process, after collections. */
import { fork } from 'node:child_process';
import { once } from 'node:events';
import test from 'ava';
import { range } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';

/** Compiled code takes up to half of this. A hot Observable emits fifty times as much. */
const SLACK = 1 << 21;
const ITEMS = 100_000;
const WINDOW = 64;
const BUFFER = 1024;

const children = [];
test.after.always(() => children.forEach((child) => child.kill('SIGKILL')));

function start(...args) {
  const program = new URL('programs/memory.js', import.meta.url);
  const child = fork(program, args, { execArgv: ['--expose-gc'] });
  const died = once(child, 'exit').then(([code]) => Promise.reject(new Error(`Exit ${code}`)));
  children.push(child);
  return { child, reply: async () => (await Promise.race([once(child, 'message'), died]))[0] };
}

async function startPair(link) {
  const client = start(link, await start(link).reply());
  await client.reply();
  return client;
}

for (const link of quickOrFull(['shm'], ['shm', 'tcp'])) {
  let pair;
  async function run(t, scenario) {
    const { child, reply } = await (pair ??= startPair(link));
    child.send(scenario);
    const { grown, ...outcome } = await reply();
    t.log(`The client grew by ${grown.client} bytes, and the server by ${grown.server}`);
    t.true(grown.client < SLACK && grown.server < SLACK);
    return outcome;
  }

  test.serial(`${link}: an async iterable waits for a subscriber that does not read`, async (t) => {
    const indexes = range(200).map((index) => index + 1);
    t.deepEqual(await run(t, { name: 'iterable' }), { pulled: WINDOW, indexes });
  });

  for (const [overflow, buffered, rest] of [
    ['drop-oldest', range(BUFFER).map((index) => ITEMS - BUFFER + index)],
    ['drop-newest', range(BUFFER).map((index) => WINDOW + index)],
    ['error', [], { code: 'DAT_QUEUE_FULL' }],
  ]) {
    test.serial(`${link}: memory is flat under a hot Observable with '${overflow}'`, async (t) => {
      const indexes = [...range(WINDOW).slice(1), ...buffered];
      const outcome = await run(t, { name: 'hot', overflow, items: ITEMS });
      t.deepEqual(outcome, { indexes, open: 0, ...rest });
    });
  }

  test.serial(`${link}: 200,000 calls, streams, timeouts and handles leave nothing`, async (t) => {
    t.deepEqual(await run(t, { name: 'churn', total: 200_000 }), { right: 200_000 });
  });
}
