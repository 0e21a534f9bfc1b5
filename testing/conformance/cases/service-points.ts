import assert from 'node:assert/strict';
import { firstValueFrom } from 'rxjs';
import type { Case, Script } from '../case.js';
import { assertPattern, INVALID_PARAMETER, INVALID_STATE, recordStates } from '../checks.js';
import type { Side, Target } from '../side.js';

const REJECTED = { reason: 'peer-rejected' };

const greet: Script = async (side) =>
  (await side.connect(side.endpoint())).endpoint.send(side.filled(8, 1));

function expectRejection(side: Side, target: Target): Promise<void> {
  return assert.rejects(side.endpoint().connect(target), REJECTED);
}

export const servicePoints: Case[] = [
  {
    name: 'a port is taken until its service point closes',
    client(side) {
      const point = side.own(side.ia.listen());
      const { port } = point;
      assert.ok(port > 0);
      assert.throws(() => side.ia.listen({ port }), { code: 'DAT_CONN_QUAL_IN_USE' });
      point.close();
      assert.equal(side.own(side.ia.listen({ port })).port, port);
    },
  },
  {
    name: 'a request and its connection outlive their service point',
    client: greet,
    async server(side) {
      const request = await side.request();
      request.servicePoint.close();
      const ep = side.endpoint();
      const received = ep.receive(side.zeros(8));
      await request.accept(ep);
      assert.deepEqual([request.local, request.remote], [ep.local, ep.remote]);
      assertPattern((await received).segment.bytes, 1);
    },
  },
  {
    name: 'requests beyond the backlog are rejected, and so is one that is closed',
    async client(side) {
      const target = await side.oobReceive<Target>();
      const first = expectRejection(side, target);
      await side.barrier();
      await expectRejection(side, target);
      await side.barrier();
      await first;
    },
    async server(side) {
      const request = await side.request({ backlog: 1 });
      await side.barrier();
      await side.barrier();
      request.close();
      assert.deepEqual([side.ia.counters().requests, side.ia.counters().rejected], [2, 2]);
    },
  },
  {
    name: 'a reserved one gives its endpoint to the first request, and rejects the next',
    async client(side) {
      const target = await side.oobReceive<Target>();
      const ep = side.endpoint();
      await ep.connect(target);
      await ep.send(side.filled(8, 1));
      await expectRejection(side, target);
    },
    async server(side) {
      const ep = side.endpoint();
      const states = recordStates(ep);
      const received = ep.receive(side.zeros(8));
      const request = await side.request({ endpoint: ep });
      assert.ok(request.endpoint === ep);
      assert.throws(() => ep.close(), INVALID_STATE);
      await assert.rejects(request.accept(side.endpoint()), INVALID_PARAMETER);
      await request.accept();
      assertPattern((await received).segment.bytes, 1);
      const pending = ['passive-connection-pending', 'completion-pending'];
      assert.deepEqual(states, ['unconnected', 'reserved', ...pending, 'connected']);
    },
  },
  {
    name: 'a reserved endpoint is free again after a close or a reject',
    async client(side) {
      await expectRejection(side, await side.oobReceive<Target>());
      await greet(side);
    },
    async server(side) {
      const ep = side.endpoint();
      const received = ep.receive(side.zeros(8));
      side.ia.listen({ endpoint: ep }).close();
      (await side.request({ endpoint: ep })).reject();
      assert.equal(ep.state, 'unconnected');
      await (await side.request()).accept(ep);
      assertPattern((await received).segment.bytes, 1);
    },
  },
  {
    name: 'a reserved one that has had its request leaves a later reservation alone',
    async client(side) {
      await expectRejection(side, await side.oobReceive<Target>());
    },
    async server(side) {
      const ep = side.endpoint();
      const request = await side.request({ endpoint: ep });
      request.reject();
      const later = side.ia.listen({ endpoint: ep });
      request.servicePoint.close();
      assert.equal(ep.state, 'reserved');
      later.close();
      assert.equal(ep.state, 'unconnected');
    },
  },
  {
    name: 'one can make the endpoints, and a reject destroys the one that it made',
    async client(side) {
      await expectRejection(side, await side.oobReceive<Target>());
      await greet(side);
    },
    async server(side) {
      const createEndpoints = { zone: side.pz, maxReceives: 3 };
      const rejected = await side.request({ createEndpoints });
      rejected.reject();
      assert.equal(rejected.endpoint?.isOpen, false);
      const request = await side.request({ createEndpoints });
      assert.ok(request.endpoint !== undefined);
      const ep = side.own(request.endpoint);
      assert.deepEqual([ep.state, ep.receivesAvailable], ['tentative-connection-pending', 3]);
      ep.modify({ maxRequests: 5 });
      const received = ep.receive(side.zeros(8));
      await request.accept();
      assertPattern((await received).segment.bytes, 1);
    },
  },
  {
    name: 'a request that is handed off arrives anew, with its private data',
    async client(side) {
      const ep = side.endpoint();
      await side.connect(ep, { privateData: Uint8Array.of(7) });
      await ep.send(side.filled(8, 1));
    },
    async server(side) {
      const other = side.own(side.ia.listen());
      const first = await side.request();
      first.handOff(other);
      first.servicePoint.close();
      const second = await firstValueFrom(other.requests$);
      assert.ok(!first.isOpen && second.servicePoint === other);
      assert.equal(second.privateData[0], 7);
      const ep = side.endpoint();
      const received = ep.receive(side.zeros(8));
      await second.accept(ep);
      assertPattern((await received).segment.bytes, 1);
    },
  },
];
