/** Finding adapters, and what users are told when a machine is not set up. */
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { listAdapters, openAdapter } from 'udapl';
import { onDevice, PROGRAMS, shell } from './support.js';

const describe = (name, adapters = listAdapters()) => adapters.find((a) => a.name === name);

/** Runs one of programs.js with mounts and limits of its own. */
async function runAfter(preparation, program) {
  const command = `${preparation}; exec ${process.execPath} ${PROGRAMS} ${program}`;
  return JSON.parse(await shell(`unshare --mount bash -ec '${command}'`));
}

function addressOf(name, options) {
  const ia = openAdapter(name, options);
  ia.close();
  return ia.attributes.address;
}

export default {
  // Each queue takes one page of the context's mmap offsets, so no offset is skipped.
  'siw0: a queue can be made at any mmap offset': onDevice('siw0', ({ ia, pz }) => {
    for (let count = 0; count < 200; count++) pz.createSharedReceiveQueue({ maxReceives: 1 });
    assert.equal(ia.resources()['shared-receive-queue'], 200);
  }),

  'both devices are listed, with their best address first'() {
    const [rxe, siw] = listAdapters();
    assert.deepEqual([rxe.name, rxe.transport, rxe.problem], ['rxe0', 'roce', undefined]);
    assert.match(rxe.guid, /^0x505400fffe[\da-f]{6}$/);
    const addresses = ['192.0.2.1', '2001:db8::1', 'fe80::5054:ff:fe00:1%roce0'];
    const gids = ['fe80::5054:ff:fe00:1', '::ffff:192.0.2.1', '2001:db8::1'].map((gid, index) => ({
      index,
      gid,
      type: 'roce-v2',
    }));
    const rate = parseFloat(readFileSync('/sys/class/infiniband/rxe0/ports/1/rate', 'utf8'));
    const link = { linkLayer: 'ethernet', rate, gids };
    assert.deepEqual(rxe.ports, [
      { number: 1, state: 'active', interface: 'roce0', mtu: 4096, addresses, ...link },
    ]);
    assert.deepEqual([siw.name, siw.transport, siw.problem], ['siw0', 'iwarp', undefined]);
    assert.equal(siw.ports[0].addresses[0], '198.51.100.1');
  },

  'rxe0 reports its quirks': onDevice('rxe0', ({ ia: { attributes } }) => {
    assert.deepEqual([attributes.windows, attributes.enforcesWindowBounds], [true, false]);
    assert.deepEqual([attributes.atomics, attributes.growsSharedQueues], [true, true]);
  }),

  'siw0 reports its quirks': onDevice('siw0', ({ ia: { attributes } }) => {
    const missing = ['windows', 'atomics', 'zeroBasedRegions', 'solicitedNotification'];
    for (const name of missing) assert.equal(attributes[name], false, name);
  }),

  async 'a routable address wins, with IPv6 alone too, and can be overridden'() {
    assert.equal(addressOf('rxe0', { address: '2001:DB8:0::1' }), '2001:db8::1');
    assert.throws(() => addressOf('rxe0', { address: '192.0.2.9' }), /it has 192\.0\.2\.1/);
    await shell('ip address del 192.0.2.1/24 dev roce0');
    try {
      assert.equal(addressOf('rxe0'), '2001:db8::1');
    } finally {
      await shell('ip address add 192.0.2.1/24 dev roce0');
    }
  },

  "dat.conf's names lead to their devices"() {
    assert.deepEqual(
      ['ofa-v2-roce', 'ofa-v2-iwarp'].map((name) => addressOf(name)),
      ['192.0.2.1', '198.51.100.1'],
    );
  },

  async 'a port with no address says so'() {
    await shell('ip address flush dev iwarp0');
    try {
      assert.match(describe('siw0').problem, /no IP address; give iwarp0 one/);
    } finally {
      await shell('ip address add 198.51.100.1/24 dev iwarp0');
    }
  },

  async 'siw reads into a region that fits the memlock limit only once'() {
    const preparation = 'chmod 666 /dev/infiniband/*; ulimit -l 8192';
    assert.deepEqual(await runAfter(preparation, 'largeRead'), [7, 7, 7, 7, 0]);
  },

  async 'an unprivileged user is told of the memlock limit, and of a closed device node'() {
    const nodes = '/dev/infiniband/uverbs*';
    const preparation = `chmod 600 ${nodes}; ulimit -l 1024`;
    const { large, small, adapters, open } = await runAfter(preparation, 'unprivileged');
    assert.equal(large.code, 'DAT_INSUFFICIENT_RESOURCES');
    assert.match(large.message, /16777216 bytes.*1048576 bytes.*ulimit -l unlimited/);
    assert.equal(small, 'succeeded');
    assert.match(describe('siw0', adapters).problem, /may not open \/dev\/infiniband\/uverbs1/);
    assert.match(open.message, /may not open/);
  },

  async 'a device with no driver is listed with the remedy'() {
    const { adapters } = await runAfter('mount -t tmpfs none /etc/libibverbs.d', 'list');
    assert.match(describe('siw0', adapters).problem, /install.*ibverbs-providers/);
    assert.equal(describe('siw0', adapters).transport, 'iwarp');
  },

  async 'without libibverbs the devices are listed with the remedy'() {
    const hide = 'mount --bind /dev/null $(realpath /usr/lib/*/libibverbs.so.1)';
    const { adapters } = await runAfter(hide, 'list');
    for (const name of ['rxe0', 'siw0']) {
      assert.match(describe(name, adapters).problem, /apt-get install libibverbs1/);
    }
  },
};
