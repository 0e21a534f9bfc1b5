/** Uses every entry point, and prints each step that has passed. With the argument `mpi` it is a rank. */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { isMainThread, parentPort, Worker } from 'node:worker_threads';
import { firstValueFrom } from 'rxjs';
import { DatError, openAdapter } from 'udapl';
import { createId } from 'udapl/cm';
import { openMadDevice } from 'udapl/mad';
import { init } from 'udapl/mpi';
import { getProvider, registerProvider } from 'udapl/provider';
import { createSocket } from 'udapl/rds';
import { conformanceCases, runConformance } from 'udapl/testing';
import { startServers, useServers } from './traffic.js';

const STEPS = {
  async protocols() {
    const servers = await startServers();
    await useServers(servers.ports, 'shm');
    await servers.close();
  },

  async worker() {
    const worker = new Worker(process.argv[1]);
    const [ports] = await once(worker, 'message');
    await useServers(ports, 'shm');
    await worker.terminate();
  },

  async rds() {
    const [from, to] = [createSocket({ servicePort: 0 }), createSocket({ servicePort: 0 })];
    await from.bind();
    await from.send('hello', await to.bind());
    assert.equal((await firstValueFrom(to.messages$)).data.toString(), 'hello');
    await from.flush();
    from.close();
    to.close();
  },

  async cm() {
    const [listener, client] = [createId(), createId()];
    const { port } = await listener.listen({ host: '127.0.0.1' });
    const connected = client.connect({ host: '127.0.0.1', port });
    const id = await firstValueFrom(listener.requests$);
    await Promise.all([id.accept(), connected]);
    assert.equal(client.endpoint.state, 'connected');
    await Promise.all([client.close(), id.close(), listener.close()]);
  },

  mad() {
    const message = /no InfiniBand or RoCE device|libibumad/;
    assert.throws(() => openMadDevice('absent'), { code: 'DAT_PROVIDER_NOT_FOUND', message });
  },

  /** The suite's first case of each topic drives endpoints, on a provider of our own. */
  async testing() {
    const soft = getProvider('soft');
    registerProvider({
      name: 'own',
      list: () => soft.list().map((info) => ({ ...info, name: 'own0' })),
      open: (_, options, events) => soft.open('soft', options, events),
    });
    openAdapter('own0').close();
    const byTopic = new Map(
      conformanceCases.toReversed().map((name) => [name.split(':')[0], name]),
    );
    const cases = [...byTopic.values()];
    for await (const result of runConformance('soft', { cases })) {
      assert.equal(result.outcome, 'passed', JSON.stringify(result));
    }
    const dying = conformanceCases.filter((name) => name.includes('a peer that is killed'));
    const { value } = await runConformance('soft', { cases: dying }).next();
    assert.deepEqual([value.outcome, /bundle/.test(value.reason)], ['skipped', true]);
    for (const peer of ['worker', 'process']) {
      const expected = { code: 'DAT_MODEL_NOT_SUPPORTED', message: /bundle/ };
      await assert.rejects(runConformance('soft', { peer }).next(), expected);
    }
  },
};

async function main() {
  if (!isMainThread) {
    parentPort.postMessage((await startServers()).ports);
  } else if (process.argv[2] === 'mpi') {
    const world = await init();
    console.log((await world.allReduce(Float64Array.of(world.rank + 1), 'sum'))[0]);
  } else {
    for (const [name, step] of Object.entries(STEPS)) {
      await step();
      console.log(name);
    }
  }
}

// CommonJS has no top-level await.
main().catch((error) => {
  console.error(error instanceof DatError ? `${error.code}: ${error.message}` : error);
  process.exit(1);
});
