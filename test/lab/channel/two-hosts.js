/** Host 2 echoes and then pulls its cables, and host 1 must notice. The checks run in order. */
import assert from 'node:assert/strict';
import { existsSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { firstValueFrom } from 'rxjs';
import { connect, listen } from 'udapl/channel';
import { pattern, until } from '../../helpers.js';
import { assertBytes, MiB } from '../../protocols/channel/suite/rig.js';
import { shell } from '../verbs/support.js';

const KEEP_ALIVE_MS = 3000;
const SERVERS = { rxe0: '192.0.2.2', siw0: '198.51.100.2', soft: '198.51.100.2' };
/** The client's adapter, and the server's. */
const ROUTES = [
  ['rxe0', 'rxe0'],
  ['siw0', 'siw0'],
  ['soft', 'soft'],
  ['soft', 'siw0'],
  ['siw0', 'soft'],
];

function tell(name, value = true) {
  writeFileSync(`/run/lab/${name}.new`, JSON.stringify(value));
  renameSync(`/run/lab/${name}.new`, `/run/lab/${name}`);
}

async function hear(name) {
  await until(() => existsSync(`/run/lab/${name}`), 100);
  return JSON.parse(readFileSync(`/run/lab/${name}`, 'utf8'));
}

export async function serveThenVanish() {
  const ports = {};
  const open = [];
  for (const [adapter, host] of Object.entries(SERVERS)) {
    const server = await listen({ adapter, host });
    ports[adapter] = server.port;
    open.push(server);
    server.channels$.subscribe((channel) => {
      open.push(channel);
      channel.consume(({ data }) => channel.send(data)).subscribe({ error: () => undefined });
    });
  }
  tell('ports', ports);
  await hear('vanish');
  await shell('ip link set roce0 down; ip link set iwarp0 down');
  tell('vanished');
  await hear('noticed');
  for (const resource of open) resource[Symbol.dispose]();
}

const opened = [];

async function exchange([adapter, server]) {
  const target = { adapter, host: SERVERS[server], port: (await hear('ports'))[server] };
  const open = () => connect({ ...target, keepAlive: KEEP_ALIVE_MS });
  const pair = [await open(), await open()];
  for (const size of [0, 9000, MiB + 1]) {
    const [{ data }] = await Promise.all([pair[0].receive(), pair[0].send(pattern(size))]);
    assertBytes(data, pattern(size));
  }
  await Promise.all([pair[1].receive(), pair[1].send([])]);
  // A software peer answers only when its thread is free, so `siw` has nothing to wait for.
  if (adapter === 'siw0' && server === 'soft') await Promise.all(pair.map((one) => one.close()));
  else opened.push(pair);
}

export const acrossHosts = {
  ...Object.fromEntries(
    ROUTES.map((route) => [`${route.join(' reaches ')} on another host`, () => exchange(route)]),
  ),

  async 'a host that vanishes is noticed, with data in flight or with none'() {
    const channels = opened.flat();
    try {
      assert.deepEqual(
        channels.map(({ isOpen }) => isOpen),
        new Array(8).fill(true),
      );
      tell('vanish');
      await hear('vanished');
      for (const [busy] of opened) void busy.send(pattern(9000));
      for (const channel of channels) {
        await assert.rejects(channel.receive({ timeout: 8 * KEEP_ALIVE_MS }), { reason: 'broken' });
      }
    } finally {
      tell('noticed');
    }
  },

  async 'a device that is removed fails its channels and its server, and can come back'() {
    const adapter = 'siw0';
    const meet = async () => {
      const server = await listen({ adapter });
      const connected = connect({ adapter, port: server.port });
      return [server, await firstValueFrom(server.channels$), await connected];
    };
    const [server, ...pair] = await meet();
    const allocation = pair[0].allocate(8);
    const stopped = assert.rejects(firstValueFrom(server.channels$), { message: /siw0 has gone/ });
    await shell('rdma link delete siw0');
    await stopped;
    for (const channel of pair) assert.equal(await channel.closed, 'broken');
    await shell('rdma link add siw0 type siw netdev iwarp0');
    for (const resource of [...(await meet()), allocation]) resource[Symbol.dispose]();
  },
};
