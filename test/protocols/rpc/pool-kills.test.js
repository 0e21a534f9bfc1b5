/** Real servers are killed, and started again on their ports, while a pool maps 100,000 items. */
import { fork } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { once } from 'node:events';
import { setImmediate as turn } from 'node:timers/promises';
import test from 'ava';
import fc from 'fast-check';
import { lastValueFrom, tap } from 'rxjs';
import { connectPool } from 'udapl/rpc';
import { fuzzSettings } from '../../fuzz-settings.js';
import { range } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';

const ITEMS = 100_000;
const SERVERS = 3;
const CONCURRENCY = 128;
const KILLS = quickOrFull(4, 20);
const ATTEMPTS = 'tracing:udapl:rpc:call:start';

/**
 * One kill in each stretch of the items. Every other one is a trap, which kills the server that holds that
 * item. The rest kill a chosen server, whatever it is doing, as that item is pulled.
 */
function planKills(seed) {
  const stretch = ITEMS / KILLS;
  const choice = fc.tuple(fc.nat(stretch - 8 * CONCURRENCY), fc.nat(SERVERS - 1));
  const choices = fc.sample(fc.noBias(choice), { seed, numRuns: KILLS });
  return new Map(
    choices.map(([offset, victim], i) => [i * stretch + offset, { victim, isTrap: i % 2 === 0 }]),
  );
}

for (const link of ['shm', 'tcp']) {
  test.serial(
    `${link}: each result comes once and in order while servers are killed`,
    async (t) => {
      const { seed } = fuzzSettings(1);
      const kills = planKills(seed);
      // The token keeps the pool from any other server that takes a port between two of ours.
      const options = { adapter: 'soft', adapterOptions: { links: [link] }, token: randomUUID() };
      /** The processes that each trap has come to. */
      const trapped = new Map();

      async function load() {
        const child = fork(new URL('programs/pool-server.js', import.meta.url), { execArgv: [] });
        t.teardown(() => child.kill('SIGKILL'));
        await once(child, 'message');
        return child;
      }

      async function listen(child, port) {
        child.send({ ...options, port });
        const server = { child, ...(await once(child, 'message'))[0] };
        child.on('message', ({ trap }) => {
          trapped.set(trap, [...(trapped.get(trap) ?? []), child.pid]);
          if (trapped.get(trap).length === 1) restarted = restart(server);
          else child.send('go on');
        });
        return server;
      }

      const servers = await Promise.all(range(SERVERS).map(async () => listen(await load(), 0)));
      const pool = await connectPool(
        servers.map(({ port }) => ({ port })),
        options,
      );
      t.teardown(() => pool.close());
      const signals = [];
      let spare;
      let restarted;

      async function restart(server) {
        const { child } = server;
        child.kill('SIGKILL');
        signals.push((await once(child, 'exit'))[1]);
        servers[servers.indexOf(server)] = await listen(spare, server.port);
        // A call is not repeated, so this one may fail.
        while ((await pool.call('pid').catch(() => 0)) !== spare.pid) await turn();
      }

      async function* items() {
        for (let index = 0; index < ITEMS; index++) {
          if (index === 0 || kills.has(index - 4 * CONCURRENCY)) {
            await restarted;
            if (signals.length < KILLS) spare = await load();
          }
          const kill = kills.get(index);
          if (kill?.isTrap === false) restarted = restart(servers[kill.victim]);
          yield { index, isTrap: kill?.isTrap };
        }
      }

      let attempts = 0;
      const count = ({ method }) => (attempts += method === 'work');
      subscribe(ATTEMPTS, count);
      t.teardown(() => unsubscribe(ATTEMPTS, count));
      const pids = new Set();
      const wrong = [];
      let results = 0;
      const checkResult = ({ index, square, pid }) => {
        if (index !== results || square !== results ** 2) wrong.push([results, index, square]);
        pids.add(pid);
        results++;
      };
      await lastValueFrom(
        pool.map$('work', items(), { concurrency: CONCURRENCY }).pipe(tap(checkResult)),
      );

      t.log(`FUZZ_SEED=${seed}: ${KILLS} kills, ${attempts - ITEMS} items sent again`);
      t.deepEqual([results, wrong.slice(0, 5)], [ITEMS, []]);
      t.deepEqual(signals, new Array(KILLS).fill('SIGKILL'));
      const holders = [...trapped.values()].map((each) => [each.length, new Set(each).size]);
      t.deepEqual(holders, new Array(KILLS / 2).fill([2, 2]), 'each trap went to a second server');
      t.true(attempts >= ITEMS + KILLS / 2 && attempts <= ITEMS + 2 * KILLS * CONCURRENCY);
      t.true(
        servers.every(({ child }) => pids.has(child.pid)),
        'restarted servers did work',
      );
    },
  );
}
