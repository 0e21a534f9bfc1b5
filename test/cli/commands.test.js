/** The main path of each command that needs no device. The matrix files have the other cases. */
import test from 'ava';
import { openAdapter } from 'udapl';
import { measure } from '../../dist/cli/perf/client.js';
import { TESTS } from '../../dist/cli/perf/plan.js';
import { serve } from '../../dist/cli/perf/server.js';
import { printable } from '../../dist/support/printable.js';
import { start, succeeds } from './programs.js';

const udapl = (t, ...args) => start(t, 'cli/main.js', args);

test('info --json prints the attributes that the library reports', async (t) => {
  const { adapters } = JSON.parse(await succeeds(t, udapl(t, 'info', '--json')));
  const soft = openAdapter('soft');
  soft.close();
  t.deepEqual(adapters.find(({ name }) => name === 'soft').attributes, soft.attributes);
});

test('doctor moves bytes through the adapter that UDAPL_ADAPTER names', async (t) => {
  const stdout = await succeeds(t, udapl(t, 'doctor', '--timeout', 120_000));
  t.regex(stdout, /^ok +soft loopback: a send, a write and a read .* arrived intact\n$/);
});

test('perf runs both ends, and prints its figures', async (t) => {
  const perf = udapl(t, 'perf', 'send-lat', '--iterations', 10, '--warm-up', 1, '--json');
  const result = JSON.parse(await succeeds(t, perf));
  t.like(result, { test: 'send-lat', style: 'poll', size: 8, iterations: 10, adapter: 'soft' });
  t.true(result.p50Micros > 0);
});

// Both ends share this thread, which rules out the poll style. `measure` compares the bytes.
for (const [index, name] of TESTS.entries()) {
  const style = index % 2 === 0 ? 'stream' : 'promise';
  test.serial(`perf's ${name} moves the right bytes in the ${style} style`, async (t) => {
    const adapter = openAdapter('soft');
    t.teardown(() => adapter.close());
    const listener = adapter.listen();
    const address = { host: listener.address, port: listener.port };
    const plan = { test: name, style, size: 1001 };
    // The throughput tests need more than one grant of credit.
    const iterations = name.endsWith('-lat') ? 51 : 1501;
    const [result] = await Promise.all([
      measure(adapter, address, plan, { iterations, warmUp: 1 }),
      serve(adapter, listener, name),
    ]);
    t.like(result, { ...plan, iterations });
    t.true((result.p50Micros ?? result.messagesPerSecond) > 0);
  });
}

test('control characters are spelled out, and other text is kept', (t) => {
  t.is(printable('µs\x1b[2J\x9b\r\u202e'), 'µs\\u001b[2J\\u009b\\u000d\\u202e');
});
