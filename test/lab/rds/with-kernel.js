/** Our sockets on host 1, and the kernel's on host 2. */
import assert from 'node:assert/strict';
import { mock } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { firstValueFrom } from 'rxjs';
import { rdsPingCommand } from '../../../dist/cli/rds-ping.js';
import { failureOf, range, until } from '../../helpers.js';
import {
  adapterOf,
  connectionsOf,
  counting,
  cutLinks,
  MIB,
  numbered,
  numberOf,
  pattern,
  socketInfo,
  take,
} from '../../protocols/rds/helpers.js';
import { digest, KERNEL_HOST, kernelSocket } from './kernel.js';
import { eachWithSockets, newAddress } from './support.js';

const SIZES = [0, 1, 4096, 4097, MIB];
const SPAN = 20_000;
const ACCESS = ['remote-read', 'remote-write'];

async function toKernel(ours, theirs, size) {
  const data = pattern(size, 3);
  await ours.send(data, theirs);
  const { length, port, digest: received } = await theirs.receive();
  assert.deepEqual([length, port, received], [size, ours.address().port, digest(data)]);
}

async function fromKernel(ours, theirs, size) {
  await theirs.send(ours.address(), size, 7);
  const { data, address, port } = await ours.receive();
  assert.deepEqual([address, port], [theirs.address, theirs.port]);
  assert.ok(data.equals(pattern(size, 7)), `${size} bytes`);
}

/** Every size both ways on a fresh connection, which is made by the side that `first` sends from. */
const exchange =
  (first, second, { family = 4, typeOfService = 0, sizes = SIZES } = {}) =>
  async (open) => {
    const ours = await open(await newAddress(family), { typeOfService });
    const theirs = await kernelSocket({
      typeOfService,
      address: family === 4 ? KERNEL_HOST : '2001:db8::2',
    });
    for (const size of sizes) {
      await first(ours, theirs, size);
      await second(ours, theirs, size);
    }
    await ours.flush();
    const { requests, established } = adapterOf(ours).counters();
    assert.deepEqual([requests, established], [first === fromKernel ? 1 : 0, 1]);
    const [connection, ...others] = connectionsOf(ours);
    assert.deepEqual(
      [connection.link, connection.typeOfService, others],
      ['roce', typeOfService, []],
    );
  };

const connected = (check, options) => async (open) => {
  const ours = await open(await newAddress());
  const theirs = await kernelSocket(options);
  await toKernel(ours, theirs, 1);
  await check(ours, theirs);
};

export default eachWithSockets({
  'we connect first, and exchange 0, 1, 4096, 4097 and 1,048,576 bytes': exchange(
    toKernel,
    fromKernel,
  ),
  'the kernel connects first, and exchanges the same sizes': exchange(fromKernel, toKernel),
  'we connect over IPv6': exchange(toKernel, fromKernel, { family: 6, sizes: [4097] }),
  'the kernel connects over IPv6': exchange(fromKernel, toKernel, { family: 6, sizes: [4097] }),
  'we connect with a type of service': exchange(toKernel, fromKernel, {
    typeOfService: 4,
    sizes: [1],
  }),
  'the kernel connects with one': exchange(fromKernel, toKernel, { typeOfService: 4, sizes: [1] }),

  async 'a flush ends although the last message of a burst was cancelled'(open) {
    const ours = await open(await newAddress());
    const theirs = await kernelSocket();
    const other = { address: theirs.address, port: theirs.port + 1 };
    await Promise.all([ours.send(pattern(6), theirs), ours.send('never', other)]);
    assert.equal(ours.cancel(other), 1);
    await ours.flush();
    assert.equal((await theirs.receive()).digest, digest(pattern(6)));
  },

  async 'both sides connect at once'(open) {
    const ours = await open(await newAddress());
    const theirs = await kernelSocket();
    await Promise.all([theirs.send(ours.address(), 5, 7), ours.send(pattern(6), theirs)]);
    assert.deepEqual((await ours.receive()).data, pattern(5, 7));
    assert.equal((await theirs.receive()).digest, digest(pattern(6)));
  },

  'pings are answered both ways': connected(async (ours, theirs) => {
    await ours.send('', { address: KERNEL_HOST, port: 0 });
    const { data, address, port } = await ours.receive();
    assert.deepEqual([data.length, address, port], [0, KERNEL_HOST, 0]);
    await theirs.send({ ...ours.address(), port: 0 }, 0);
    const answer = await theirs.receive();
    assert.deepEqual([answer.length, answer.port], [0, 0]);
  }),

  // In this process, since another takes longer to start here than all these checks take to run.
  async 'udapl rds-ping reaches the kernel'() {
    const log = mock.method(console, 'log', () => undefined);
    await rdsPingCommand()
      .parseAsync([KERNEL_HOST, '-c', '3', '-i', '0', '-W', '60000'], { from: 'user' })
      .finally(() => log.mock.restore());
    assert.match(log.mock.calls.at(-1).arguments[0], /answered 3 of 3 pings from 192\.0\.2\.1$/);
  },

  "the kernel's congestion holds our sends back, until it has read": connected(
    async (ours, theirs) => {
      const risen = counting();
      let count = 0;
      for (; ours.trySend(pattern(4096, count), theirs); count++) await ours.flush();
      assert.equal(risen().congestedSends, 1);
      const notice = firstValueFrom(ours.notifications$);
      const waiting = ours.send(pattern(4096, count), theirs);
      await toKernel(ours, await kernelSocket(), 1);
      for (const n of range(count + 1)) {
        assert.equal((await theirs.receive()).digest, digest(pattern(4096, n)));
      }
      await waiting;
      const { type, port } = await notice;
      assert.deepEqual([type, port], ['uncongested', theirs.port]);
    },
    { buffer: 32_768 },
  ),

  async "our congestion holds the kernel's sends back, until we have read"(open) {
    const ours = await open(await newAddress(), { receiveBufferSize: 32_768 });
    const theirs = await kernelSocket();
    await fromKernel(ours, theirs, 1);
    let count = 0;
    const flood = async () => {
      for (; ; count++) await theirs.trySend(ours.address(), 4096, count);
    };
    assert.equal((await failureOf(flood())).code, 'ENOBUFS');
    assert.ok(socketInfo(ours).congested);
    const waiting = theirs.send(ours.address(), 4096, count);
    for (const n of range(count + 1))
      assert.deepEqual((await ours.receive()).data, pattern(4096, n));
    await waiting;
  },

  'the kernel reads and writes through our cookie': connected(async (ours, theirs) => {
    const memory = pattern(SPAN + 50, 1).subarray(50);
    const lend = async (useOnce) => {
      const region = ours.register(memory, { access: ACCESS, useOnce });
      await ours.send('', theirs, { cookie: region.cookie });
      assert.equal((await theirs.receive()).cookie, region.cookie);
      return region;
    };
    const lasting = await lend(false);
    await theirs.read(ours.address(), SPAN, lasting.cookie);
    await ours.receive();
    assert.equal((await theirs.receive()).status, 0);
    assert.equal(await theirs.inspect(SPAN), digest(memory));
    const once = await lend(true);
    await theirs.write(ours.address(), SPAN, 9, once.cookie);
    await ours.receive();
    assert.ok(memory.equals(pattern(SPAN, 9)));
    assert.equal((await theirs.receive()).status, 0);
    assert.deepEqual([lasting.isOpen, once.isOpen], [true, false]);
  }),

  "we read and write through the kernel's cookie": connected(async (ours, theirs) => {
    await theirs.offer(ours.address(), SPAN, 11);
    const { cookie } = await ours.receive();
    try {
      const sink = Buffer.alloc(SPAN - 10);
      await ours.read(sink, theirs, { cookie, offset: 10 });
      assert.ok(sink.equals(pattern(SPAN, 11).subarray(10)));
      await ours.write(pattern(SPAN, 12), theirs, { cookie, message: 'done' });
      assert.equal((await theirs.receive()).digest, digest(Buffer.from('done')));
      assert.equal(await theirs.inspect(SPAN), digest(pattern(SPAN, 12)));
    } finally {
      // A region that Linux still holds when a link drops stops all its connections.
      await theirs.revoke(cookie);
    }
  }),

  'nothing is lost or repeated when the link drops in mid-stream': connected(
    async (ours, theirs) => {
      const COUNT = 400;
      const CUTS = 3;
      const risen = counting();
      const echoed = theirs.echo(COUNT);
      const numbers = [];
      for (let cut = 0; cut <= CUTS; cut++) {
        const batch = COUNT / (CUTS + 1);
        for (const n of range(batch))
          void ours.send(numbered(cut * batch + n, n % 4 ? 64 : 9000), theirs);
        numbers.push(...(await take(ours, 10)).map(numberOf));
        if (cut < CUTS) cutLinks();
        numbers.push(...(await take(ours, batch - 10)).map(numberOf));
      }
      await Promise.all([echoed, ours.flush()]);
      assert.deepEqual(numbers, range(COUNT));
      // A repeat would come before these.
      await toKernel(ours, theirs, 2);
      await fromKernel(ours, theirs, 2);
      assert.ok(risen().disconnects >= CUTS && risen().retransmitted > 0, JSON.stringify(risen()));
    },
  ),

  async 'the kernel takes the messages of our successor, and delivers to it'(open) {
    const address = await newAddress();
    const first = await open(address);
    const theirs = await kernelSocket();
    for (const size of [1, 2, 3]) await toKernel(first, theirs, size);
    first.close();
    await sleep(100);
    const second = await open(address);
    await toKernel(second, theirs, 4);
    await fromKernel(second, theirs, 5);
    await until(() => connectionsOf(second)[0].unacknowledged === 0);
  },
});
