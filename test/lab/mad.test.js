/** Management datagrams on a simulated subnet, compared with the tools of infiniband-diags. */
import { join } from 'node:path';
import ava from 'ava';
import { root, testWith } from './lab.js';
import { HOSTILE, startSubnet } from './mad/subnet.js';

const PROGRAMS = [process.execPath, join(root, 'test/lab/mad/programs.js')];
const UDAPL = [process.execPath, join(root, 'dist/cli/main.js')];
// A lost datagram comes back at once, so a long timeout costs nothing.
const PATIENT = { timeout: 60_000 };

let started;
ava.after.always(async () => (await started)?.stop());

/** The tests share one subnet, in order: the first sees it before it has a manager. */
const test = (title, implementation) =>
  testWith(
    'ibsim-utils',
    'opensm',
    'infiniband-diags',
  )(title, async (t) => {
    const subnet = await (started ??= startSubnet());
    const output = async (command, host) => {
      const { status, stdout, stderr } = await subnet.run(command.map(String), host);
      if (status !== 0) throw new Error(`${command.join(' ')} ended with ${status}: ${stderr}`);
      return stdout;
    };
    const command = (args) => [...UDAPL, ...args.map(String), '--timeout', '60000'];
    await implementation(t, {
      subnet,
      output,
      udapl: (...args) => subnet.run(command(args)),
      json: async (args, host) => JSON.parse(await output(command([...args, '--json']), host)),
      call: async (calls) => JSON.parse(await output([...PROGRAMS, 'call', JSON.stringify(calls)])),
      fields: async (...args) => fieldsOf(await output(args)),
    });
  });

/** The "Name:.....value" lines that smpquery and perfquery print. */
const fieldsOf = (text) =>
  Object.fromEntries([...text.matchAll(/^([\w ]+):\.*(.*)$/gm)].map((match) => match.slice(1)));

/** As infiniband-diags prints a description: a space for each byte that is not plain ASCII. */
const cleaned = (text) =>
  Buffer.from(text)
    .toString('latin1')
    .replace(/[^ -~]/g, ' ');

/** A line for each cabled port, as `ibnetdiscover --ports` has them but for the spacing. */
function cablesOf({ nodes }) {
  const end = ({ type }, { lid, number, guid }) =>
    `${type === 'switch' ? 'SW' : 'CA'} ${lid} ${number} ${guid}`;
  return nodes.flatMap((node) =>
    node.ports
      .filter(({ peer }) => peer !== undefined)
      .map((port) => {
        const far = nodes.find(({ guid }) => guid === port.peer.guid);
        const farPort = far.ports.find(({ number }) => number === port.peer.port);
        const names = `( '${cleaned(node.description)}' - '${cleaned(far.description)}' )`;
        return `${end(node, port)} ${port.width}x ${port.speed} - ${end(far, farPort)} ${names}`;
      }),
  );
}

async function compareWithIbnetdiscover(t, { output, json }, host) {
  const tidy = (lines) => lines.map((line) => line.replace(/ +/g, ' ')).sort();
  const fabric = await json(['fabric'], host);
  const ports = (await output(['ibnetdiscover', '--ports'], host)).split('\n');
  t.deepEqual(tidy(cablesOf(fabric)), tidy(ports.filter((line) => line.includes(' - '))));
  const nodes = (await output(['ibnetdiscover'], host)).matchAll(/^(Switch|Ca)\t(\d+) ".-(\w+)"/gm);
  t.deepEqual(
    fabric.nodes.map(({ type, ports, guid }) => `${guid} ${type} ${ports.length}`).sort(),
    [...nodes]
      .map(([, type, ports, guid]) => `0x${guid} ${type === 'Ca' ? 'adapter' : 'switch'} ${ports}`)
      .sort(),
  );
  t.deepEqual([fabric.nodes.length, cablesOf(fabric).length, fabric.problems], [9, 22, []]);
  return fabric;
}

let fabric;
const nodeOf = (description) => fabric.nodes.find((node) => node.description === description);
const lidOf = (description) => nodeOf(description).ports.find(({ peer }) => peer).lid;

test('with no subnet manager the walk works, and counters say what is missing', async (t, tools) => {
  const { nodes } = await compareWithIbnetdiscover(t, tools);
  t.like(nodes[0].ports[0], { lid: 0, state: 'initializing' });
  const { status, stderr } = await tools.udapl('counters');
  t.is(status, 1);
  t.regex(stderr, /has no LID.*opensm/);
});

test('fabric agrees with ibnetdiscover, from a host and from a switch', async (t, tools) => {
  t.is((await tools.subnet.manage()).status, 0);
  fabric = await compareWithIbnetdiscover(t, tools);
  t.like(fabric.nodes[0], { description: 'first host', path: [] });
  t.like(nodeOf('far away').ports[0], { state: 'active', speed: 'EDR' });
  t.is((await compareWithIbnetdiscover(t, tools, 'Spine')).nodes[0].description, 'spine');
});

test('a description with escapes is exact in JSON, and text in a terminal', async (t, tools) => {
  t.truthy(nodeOf(HOSTILE));
  for (const args of [['fabric'], ['fabric', '--json']]) {
    const { stdout } = await tools.udapl(...args);
    t.notRegex(stdout.replaceAll('\n', ''), /[\p{Cc}\p{Cf}]/u);
    t.true(stdout.includes('\\u001b]0;owned\\u0007'));
    t.true(stdout.includes('on two switches, größer'));
  }
});

test('typed attributes agree with smpquery, by LID and by route', async (t, { call, fields }) => {
  const cases = [
    ['spine', 0],
    ['leaf two', 2],
    ['leaf two', 4],
    ['second port only', 2],
  ].flatMap(([name, port]) => {
    const lid = lidOf(name);
    const { path } = nodeOf(name);
    return [
      { target: { lid }, port, address: [lid] },
      { target: { path }, port, address: ['--Direct', [0, ...path].join()] },
    ];
  });
  const ours = await call(
    cases.flatMap(({ target, port }) => [
      ['nodeInfo', target, PATIENT],
      ['nodeDescription', target, PATIENT],
      ['portInfo', target, port, PATIENT],
    ]),
  );
  for (const { address, port } of cases) {
    const node = await fields('smpquery', 'nodeinfo', ...address);
    t.deepEqual(ours.shift(), {
      type: { Switch: 'switch', 'Channel Adapter': 'adapter' }[node.NodeType],
      portCount: Number(node.NumPorts),
      guid: node.Guid,
      systemGuid: node.SystemGuid,
      localPort: Number(node.LocalPort),
      portGuid: node.PortGuid,
      partitionCapacity: Number(node.PartCap),
      vendorId: Number(node.VendorId),
      deviceId: Number(node.DevId),
      revision: Number(node.Revision),
    });
    t.is(ours.shift(), (await fields('smpquery', 'nodedesc', ...address))['Node Description']);
    const info = await fields('smpquery', 'portinfo', ...address, port);
    t.deepEqual(ours.shift(), {
      gidPrefix: info.GidPrefix,
      lid: Number(info.Lid),
      lmc: Number(info.LMC),
      managerLid: Number(info.SMLid),
      capabilities: Number(info.CapMask),
      localPort: Number(info.LocalPort),
      state: info.LinkState.toLowerCase(),
      physicalState: { LinkUp: 'link-up', Polling: 'polling' }[info.PhysLinkState],
      width: parseInt(info.LinkWidthActive),
      speed: { '2.5 Gbps': 'SDR', '5.0 Gbps': 'DDR' }[info.LinkSpeedActive],
      mtu: Number(info.NeighborMTU),
    });
  }
});

/** Our name for each counter, perfquery's, and a value that fills its width. */
const TRAFFIC = [
  ['wordsSent', 'PortXmitData', 0xf1020304],
  ['wordsReceived', 'PortRcvData', 0xf2030405],
  ['packetsSent', 'PortXmitPkts', 0xf3040506],
  ['packetsReceived', 'PortRcvPkts', 0xf4050607],
];
const COUNTERS = [
  ['symbolErrors', 'SymbolErrorCounter', 0xf102],
  ['linkRecoveries', 'LinkErrorRecoveryCounter', 0xf3],
  ['linkDowns', 'LinkDownedCounter', 0xf4],
  ['receiveErrors', 'PortRcvErrors', 0xf506],
  ['remotePhysicalErrors', 'PortRcvRemotePhysicalErrors', 0xf708],
  ['switchRelayErrors', 'PortRcvSwitchRelayErrors', 0xf90a],
  ['sendDiscards', 'PortXmitDiscards', 0xfb0c],
  ['sendConstraintErrors', 'PortXmitConstraintErrors', 0xfd],
  ['receiveConstraintErrors', 'PortRcvConstraintErrors', 0xfe],
  ['linkIntegrityErrors', 'LocalLinkIntegrityErrors', 9],
  ['bufferOverruns', 'ExcessiveBufferOverrunErrors', 13],
  ['vl15Drops', 'VL15Dropped', 0xe102],
  ...TRAFFIC,
  ['sendWaits', 'PortXmitWait', 0xf5060708],
];
const EXTENDED = [
  ...TRAFFIC,
  ['unicastPacketsSent', 'PortUnicastXmitPkts'],
  ['unicastPacketsReceived', 'PortUnicastRcvPkts'],
  ['multicastPacketsSent', 'PortMulticastXmitPkts'],
].map(([ours, theirs], index) => [ours, theirs, 2n ** 63n + BigInt(index + 1)]);
// ibsim reports 0 for this one, whatever it was set to.
EXTENDED.push(['multicastPacketsReceived', 'PortMulticastRcvPkts', 0]);

for (const [attribute, counters, flags, type] of [
  ['PortCounters', COUNTERS, [], Number],
  ['PortCountersExtended', EXTENDED, ['--extended'], String],
]) {
  test(`${attribute} agrees with perfquery, and can be reset`, async (t, tools) => {
    // No query passes through this port, so its counters stand still.
    const where = [...flags, lidOf('edge'), 4];
    const fill = () =>
      tools.subnet.command(
        ...counters.map(
          ([, name, value]) => `PerformanceSet "Edge"[4] ${attribute}.${name}=${value}`,
        ),
      );
    const perfquery = async () => {
      const fields = await tools.fields('perfquery', ...where);
      return Object.fromEntries(counters.map(([ours, theirs]) => [ours, type(fields[theirs])]));
    };
    // ibsim never clears one of the extended counters, so perfquery sets the standard here too.
    await fill();
    await tools.output(['perfquery', '--Reset_only', ...where]);
    const cleared = await perfquery();
    t.true(Object.values(cleared).filter(Number).length <= 1);
    await fill();
    const expected = await perfquery();
    t.deepEqual(
      Object.values(expected),
      counters.map((counter) => type(counter[2])),
    );
    t.deepEqual((await tools.json(['counters', ...where])).counters, expected);
    t.deepEqual((await tools.json(['counters', '--reset', ...where])).counters, expected);
    t.deepEqual(await perfquery(), cleared);
  });
}

test('counters finds the port, or asks for one', async (t, { subnet, json, udapl, call }) => {
  t.like(await json(['counters']), { lid: lidOf('first host'), port: 1 });
  await subnet.command('PerformanceSet "Host5"[2] PortCounters.SymbolErrorCounter=1234');
  const { stdout } = await udapl('counters', lidOf('second port only'));
  t.regex(stdout, /port 2 .*symbolErrors +│ 1,234/s);
  t.regex((await udapl('counters', lidOf('spine'))).stderr, /is a switch.*from 1 to 12/);
  const { path } = nodeOf('second port only');
  t.like(await call([['portCounters', { path }, 2, PATIENT]]), [{ symbolErrors: 1234 }]);
});

test('what is not there is told apart', async (t, { call, udapl }) => {
  const [node, port] = await call([
    ['nodeInfo', { lid: 999 }, PATIENT],
    ['portInfo', { lid: lidOf('edge') }, 5, PATIENT],
  ]);
  t.is(node.code, 'DAT_TIMEOUT_EXPIRED');
  t.regex(node.message, /LID 999.*4 tries/);
  t.regex(port.message, /no such port/);
  t.regex((await udapl('fabric', '--adapter', 'mlx5_9')).stderr, /"mlx5_9", only ibsim0/);
});

test('retries get through a node that loses datagrams', async (t, { subnet, call }) => {
  await subnet.command('Error "Host4"[1] 50');
  const ask = (retries) => ['nodeDescription', { lid: lidOf('far away') }, { ...PATIENT, retries }];
  const answers = await call([...Array(60).fill(ask(0)), ...Array(60).fill(ask(100))]);
  await subnet.command('Error "Host4"[1] 0');
  t.true(answers.slice(0, 60).some(({ code }) => code === 'DAT_TIMEOUT_EXPIRED'));
  t.deepEqual(answers.slice(60), Array(60).fill('far away'));
});

test('a silent node is reported, and the rest is still listed', async (t, { subnet, udapl }) => {
  await subnet.command('Error "Host4"[1] 100');
  const { status, stdout, stderr } = await udapl('fabric', '--json');
  await subnet.command('Error "Host4"[1] 0');
  t.is(status, 1);
  t.is(JSON.parse(stdout).nodes.length, 8);
  t.true(stderr.includes(`path ${nodeOf('far away').path} for NodeInfo: no reply`), stderr);
});

test('a service on another host replies, consumes and declines', async (t, { subnet, output }) => {
  const stop = await subnet.startServer([...PROGRAMS, 'server'], 'Host4');
  const { consumed, ...replies } = JSON.parse(
    await output([...PROGRAMS, 'client', lidOf('far away')]),
  );
  t.is(consumed.code, 'DAT_TIMEOUT_EXPIRED');
  t.deepEqual(replies, { echo: [0x81, 2, 3, 4, 1], streamed: 0x100, declined: 0x0c });
  const seen = JSON.parse(await stop());
  t.deepEqual(
    seen.map(({ method }) => method),
    [3, 1, 1, 2, 1, 1],
  );
  t.true(seen.every(({ from }) => from === lidOf('first host')));
});
