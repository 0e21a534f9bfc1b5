import assert from 'node:assert/strict';
import { setImmediate as turn } from 'node:timers/promises';
import { failureOf, until } from '../../../helpers.js';
import { history, nextEvent } from './world.js';

export function listeningCases(portSpace) {
  const space = { portSpace };
  const cases = {
    async 'a listener takes over the port that was bound'(w) {
      const listener = w.id(space);
      const bound = await listener.bind({ host: w.host });
      assert.deepEqual(await listener.listen(), bound);
      assert.deepEqual(listener.sites, [{ adapter: w.adapter, address: w.host }]);
      const place = { host: w.host, port: bound.port };
      await assert.rejects(w.id(space).listen(place), { code: 'DAT_CONN_QUAL_IN_USE' });
      const connected = w.id(space).connect(place);
      await Promise.all([(await w.request(listener)).accept(), connected]);
    },

    async 'a wildcard listener hears its families, on the adapter that was reached'(w) {
      for (const [host, reachable] of [
        [undefined, [w.host]],
        ['0.0.0.0', [w.host]],
        ['::', [w.host, ...w.otherHosts.map(([, address]) => address)]],
      ]) {
        const { listener, target } = await w.listener(space, { host });
        for (const address of reachable) {
          const client = w.id(space);
          const connected = client.connect({ ...target, host: address });
          const server = await w.request(listener);
          await Promise.all([server.accept(), connected]);
          assert.deepEqual(
            [server.route.adapter, server.local.address],
            [client.route.adapter, address],
          );
        }
        const rival = w.id(space).listen({ host, port: target.port });
        await assert.rejects(rival, { code: 'DAT_CONN_QUAL_IN_USE' });
      }
    },

    async 'a loop takes the requests, loses none when it is left, and ends with the listener'(w) {
      const { listener, target } = await w.listener(space);
      const connects = [w.id(space).connect(target), w.id(space).connect(target)];
      for await (const request of listener) {
        await w.adopt(request).accept();
        break;
      }
      let count = 0;
      const serve = async () => {
        for await (const request of listener) {
          count++;
          await w.adopt(request).accept();
        }
      };
      const served = serve();
      await Promise.all(connects);
      await w.id(space).connect(target);
      await listener.close();
      await served;
      assert.equal(count, 2);
    },

    async 'a loop is refused while the events go to a subscriber'(w) {
      const { listener } = await w.listener(space);
      listener.events$.subscribe();
      const next = listener[Symbol.asyncIterator]().next();
      await assert.rejects(next, { code: 'DAT_INVALID_STATE', message: /go to a subscriber/ });
    },

    async 'requests past the backlog are rejected, until one is answered'(w) {
      const { listener, target, server, connected } = await w.knock(space, {}, { backlog: 1 });
      await assert.rejects(w.id(space).connect(target), { reason: 'peer-rejected' });
      await Promise.all([server.accept(), connected]);
      const second = w.id(space).connect(target);
      await Promise.all([(await w.request(listener)).accept(), second]);
    },

    async 'a request that nobody answers is rejected when its time is up'(w) {
      const { listener, target } = await w.listener(space, { answerTimeout: 30 });
      await assert.rejects(w.id(space).connect(target), { reason: 'peer-rejected' });
      const types = [];
      listener.events$.subscribe(({ type }) => types.push(type));
      const { request } = await nextEvent(listener, 'request-expired');
      assert.deepEqual([types, request.state], [['request-expired'], 'closed']);
      // Nobody awaits the first of these, and that must not end the process.
      void request.accept();
      await assert.rejects(request.accept(), { code: 'DAT_TIMEOUT_EXPIRED', message: /30 ms/ });
    },

    async "a listener's close rejects only the requests that nobody has seen"(w) {
      const { listener, target, server, connected } = await w.knock(space);
      const unseen = failureOf(w.id(space).connect(target));
      await until(() => server.adapter.resources()['connection-request'] === 2);
      await turn();
      assert.deepEqual(await history(listener), []);
      assert.equal((await unseen).reason, 'peer-rejected');
      await Promise.all([server.accept(), connected]);
      await assert.rejects(w.id(space).connect(target), { reason: 'non-peer-rejected' });
    },

    async 'closing a request rejects it'(w) {
      const { server, connected } = await w.knock(space);
      await server.close();
      await assert.rejects(connected, { reason: 'peer-rejected' });
    },

    async 'an id can be closed at every moment of an attempt'(w) {
      const { listener, target } = await w.listener(space);
      listener.requests$.subscribe((request) => void w.adopt(request).accept());
      const waits = [() => undefined, turn];
      for (let count = 1; count < 24; count += 2) {
        waits.push(async () => {
          for (let tick = 0; tick < count; tick++) await undefined;
        });
      }
      for (const wait of waits) {
        const client = w.id(space);
        const attempt = client.connect(target);
        await wait();
        const established = client.state === 'connected';
        await Promise.all([client.close(), client.close()]);
        if (!established) await assert.rejects(attempt, { code: 'DAT_ABORT' });
        await turn();
        assert.equal(client.state, 'closed');
        await assert.rejects(client.connect(target), { code: 'DAT_INVALID_HANDLE' });
      }
      await listener.close();
    },

    async 'a program can take each step from the event of the one before'(w) {
      const { listener, target } = await w.listener(space);
      listener.requests$.subscribe((request) => void w.adopt(request).accept());
      const client = w.id(space);
      const steps = [client.resolveAddress(target)];
      await client.events$.forEach(({ type }) => {
        const next = { 'address-resolved': 'resolveRoute', 'route-resolved': 'connect' }[type];
        steps.push(client[next ?? 'close']());
      });
      assert.equal((await Promise.all(steps)).length, 4);
    },

    async 'a handler can close the id that called it, and the listener too'(w) {
      for (const type of ['address-resolved', 'route-resolved', 'established']) {
        const { listener, target } = await w.listener(space);
        listener.requests$.subscribe((request) => {
          void w.adopt(request).accept();
          void listener.close();
        });
        const client = w.id(space);
        void client.connect(target);
        await client.events$.forEach((event) => event.type === type && client.close());
        assert.deepEqual([client.state, client.error], ['closed', undefined]);
        await listener.close();
      }
    },
  };
  return Object.fromEntries(
    Object.entries(cases).map(([title, check]) => [`${portSpace}: ${title}`, check]),
  );
}

export default {
  async "a listener's close leaves its connections alive"(w) {
    const { listener, client, server } = await w.pair();
    await listener.close();
    await w.exchange(client, server);
    await w.exchange(server, client);
  },

  async 'accepting a peer that has gone fails, or ends at once, and harms nothing'(w) {
    const { client, server, listener, target } = await w.knock();
    await client.close();
    void server.accept({ timeout: 2000 });
    await until(() => ['failed', 'disconnected'].includes(server.state));
    const connected = w.id().connect(target);
    await Promise.all([(await w.request(listener)).accept(), connected]);
  },
};
