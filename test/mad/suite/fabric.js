/** Subnets that ibsim refuses to simulate. */
import test from 'ava';
import { discoverFabric } from 'udapl/mad';
import { fakeDriver, replyTo } from '../fake-driver.js';

/** `nodeAt(path)` returns the node there: its `guid`, its `ports`, and the one that we `enter` by. */
function portInto(nodeAt) {
  const respond = (sent) => {
    const { bytes } = sent;
    const { guid, ports, enter } = nodeAt([...bytes.subarray(129, 129 + bytes[7])]);
    const attribute = Buffer.alloc(64);
    if (bytes[17] === 0x11) {
      attribute.set([1, 1, ports > 1 ? 2 : 1, ports]);
      attribute.writeUInt32BE(guid, 16);
      attribute[36] = enter;
    } else if (bytes[17] === 0x15) attribute.set([4, 0x50], 32);
    return replyTo(sent, { attribute });
  };
  return fakeDriver({ respond }).open().port();
}

test('two nodes with one GUID are reported, not merged', async (t) => {
  const { nodes, problems } = await discoverFabric(
    portInto((path) => ({ guid: path.length + 1, ports: path.length ? 1 : 2, enter: path.length })),
  );
  t.deepEqual(problems, [
    'The GUID 0x0000000000000002 belongs to both the node at path 1 and the node at path 2',
  ]);
  t.deepEqual(nodes[1].ports[0].peer, { guid: nodes[0].guid, port: 1 });
});

test('an endless chain ends at the longest route', async (t) => {
  const { nodes, problems } = await discoverFabric(
    portInto(({ length }) => ({ guid: length + 1, ports: length ? 2 : 1, enter: 1 })),
  );
  t.is(nodes.length, 64);
  t.regex(problems.join(), /more than 63 hops/);
});

test('a cable between two ports of one switch is no duplicate', async (t) => {
  const { nodes, problems } = await discoverFabric(
    portInto(([exit = 3]) => ({ guid: 1, ports: 2, enter: 3 - exit })),
  );
  t.deepEqual([problems, nodes[0].ports.map(({ peer }) => peer.port)], [[], [2, 1]]);
});

test('a signal ends the walk', async (t) => {
  const controller = new AbortController();
  const port = portInto(({ length }) => {
    if (length === 3) controller.abort();
    return { guid: length + 1, ports: length ? 2 : 1, enter: 1 };
  });
  await t.throwsAsync(discoverFabric(port, { signal: controller.signal }), { code: 'DAT_ABORT' });
});

test.serial('a close ends the walk, and not a process that was not looking', async (t) => {
  const unhandled = [];
  const record = (error) => unhandled.push(error);
  process.on('unhandledRejection', record);
  t.teardown(() => process.off('unhandledRejection', record));
  const device = fakeDriver().open();
  const walk = discoverFabric(device.port());
  device.close();
  // A second walk fails no sooner than the first, and Node then has a turn to report it.
  await t.throwsAsync(discoverFabric(device.port()));
  await new Promise(setImmediate);
  t.deepEqual(unhandled, []);
  await t.throwsAsync(walk, { code: 'DAT_ABORT' });
});
