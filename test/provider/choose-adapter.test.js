import { once } from 'node:events';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import test from 'ava';
import { DatError, listAdapters, openAdapter } from 'udapl';
import { getProvider, registerProvider } from 'udapl/provider';

process.env.DAT_OVERRIDE = fileURLToPath(new URL('dat.conf', import.meta.url));
delete process.env.UDAPL_ADAPTER;
// The choice must not depend on the devices of the machine that runs the test.
getProvider('verbs').list = () => {
  throw new DatError('DAT_PROVIDER_NOT_FOUND', 'libibverbs is not installed');
};

const port = (number, name, addresses) => ({ number, state: 'active', interface: name, addresses });
const DOWN = { name: 'down0', ports: [port(1, 'ib9', [])], problem: 'its port is down' };
const CARD = {
  name: 'mlx5_0',
  ports: [port(1, 'ib1', ['127.0.1.1']), port(2, 'ib0', ['127.0.1.2', '::ffff:0:1'])],
};

/** Adapters that look like hardware. Gives the list of the opens that reach them. */
function install(t, ...adapters) {
  const opens = [];
  const remove = registerProvider({
    name: 'mock',
    list: () => adapters.map((adapter) => ({ ...adapter, transport: 'infiniband' })),
    open(name, { address, devicePort }, events) {
      const { problem } = adapters.find((adapter) => adapter.name === name);
      if (problem) throw new DatError('DAT_INVALID_STATE', problem);
      opens.push([name, devicePort, address]);
      return getProvider('soft').open('soft', {}, events);
    },
  });
  t.teardown(remove);
  return { opens, remove };
}

test.serial('with no device the default is soft, without a warning', async (t) => {
  const warnings = [];
  const listener = (warning) => warnings.push(warning);
  process.on('warning', listener);
  const ia = openAdapter();
  ia.close();
  await new Promise(setImmediate);
  process.off('warning', listener);
  t.deepEqual([ia.name, warnings], ['soft', []]);
  t.deepEqual(
    listAdapters().map(({ name }) => name),
    ['soft'],
  );
});

test.serial('a device that cannot be used is passed over, with a warning', async (t) => {
  install(t, DOWN);
  const warned = once(process, 'warning');
  const ia = openAdapter();
  ia.close();
  t.is(ia.name, 'soft');
  t.like((await warned)[0], { code: 'UDAPL_SOFT_FALLBACK', detail: 'down0: its port is down' });
});

test.serial('the default is the first usable device, unless UDAPL_ADAPTER names one', (t) => {
  const { opens } = install(t, DOWN, CARD);
  openAdapter().close();
  process.env.UDAPL_ADAPTER = 'soft';
  openAdapter().close();
  process.env.UDAPL_ADAPTER = 'down0';
  t.throws(() => openAdapter(), { message: /its port is down/ });
  delete process.env.UDAPL_ADAPTER;
  t.deepEqual(opens, [['mlx5_0', undefined, undefined]]);
});

test.serial('addresses and cma, scm and ucm entries lead to a device and its port', (t) => {
  const { opens } = install(t, DOWN, CARD);
  const names = [
    '127.0.1.2',
    '0::FFFF:0:0001',
    'ofa-v2-ib0',
    'ofa-v2-mlx5_0-2',
    'ofa-v2-mlx5_0-1u',
  ];
  for (const name of names) openAdapter(name).close();
  t.deepEqual(opens, [
    ['mlx5_0', 2, '127.0.1.2'],
    ['mlx5_0', 2, '::ffff:0:1'],
    ['mlx5_0', 2, undefined],
    ['mlx5_0', 2, undefined],
    ['mlx5_0', 1, undefined],
  ]);
});

test.serial('a failed open lists each candidate and why it was passed over', (t) => {
  install(t, DOWN);
  const { message } = t.throws(() => openAdapter('ofa-v2-ib0'), { code: 'DAT_PROVIDER_NOT_FOUND' });
  t.regex(message, /soft: it has another name/);
  t.regex(message, /down0: .*its port is down/);
  t.regex(message, /verbs: libibverbs is not installed/);
  t.regex(message, /dat\.conf line 2: no RDMA device goes by "ib0"/);
  t.throws(() => openAdapter('nothing'), { message: /dat\.conf: it has no entry of that name/ });
});

test.serial('dat.conf is not needed, and its bad entries spoil only themselves', (t) => {
  const { opens } = install(t, CARD);
  const folder = mkdtempSync(join(tmpdir(), 'udapl-registry-'));
  const usual = process.env.DAT_OVERRIDE;
  t.teardown(() => {
    process.env.DAT_OVERRIDE = usual;
    rmSync(folder, { recursive: true });
  });
  process.env.DAT_OVERRIDE = join(folder, 'dat.conf');
  for (const name of [undefined, 'mlx5_0']) openAdapter(name).close();

  const entry = (name, link) => `${name} u2.0 threadsafe default libdaplofa.so.2 x "${link} 0" ""`;
  const lines = [entry('stale', 'ib7'), 'malformed', entry('good', 'ib7'), entry('good', 'ib0')];
  writeFileSync(process.env.DAT_OVERRIDE, lines.join('\n'));
  openAdapter('good').close();
  t.throws(() => openAdapter('stale'), {
    message: /mlx5_0: .*line 1: .*"ib7".*line 2 was skipped/s,
  });
  t.throws(() => openAdapter('unknown'), { message: /mlx5_0: .*no entry.*line 2 was skipped/s });
  t.deepEqual(
    opens.map(([, devicePort]) => devicePort),
    [undefined, undefined, 2],
  );
});

test.serial('a provider is registered once, and cannot go while it is in use', (t) => {
  const { remove } = install(t, CARD);
  t.throws(() => install(t), { code: 'DAT_PROVIDER_ALREADY_REGISTERED' });
  t.throws(() => registerProvider({ name: 'half' }), { code: 'DAT_INVALID_PARAMETER' });
  const ia = openAdapter('mlx5_0');
  t.throws(remove, { code: 'DAT_PROVIDER_IN_USE' });
  ia.close();
  remove();
  t.throws(() => getProvider('mock'), { code: 'DAT_PROVIDER_NOT_FOUND' });
});
