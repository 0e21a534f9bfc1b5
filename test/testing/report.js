/**
 * Runs the conformance suite without ava, and prints each result as a line of JSON.
 * Usage: node test/testing/report.js [--only REGEXP] [--timeout MS] ADAPTER[:PLACEMENT]...
 */
import { parseArgs } from 'node:util';
import { conformanceCases, runConformance } from 'udapl/testing';

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { only: { type: 'string', default: '' }, timeout: { type: 'string' } },
});
const cases = conformanceCases.filter((name) => new RegExp(values.only).test(name));
const timeout = values.timeout && Number(values.timeout);

for (const run of positionals) {
  const [adapter, peer] = run.split(':');
  let started = Date.now();
  for await (const result of runConformance(adapter, { peer, cases, timeout })) {
    console.log(JSON.stringify({ run, ...result, milliseconds: Date.now() - started }));
    if (result.outcome === 'failed') process.exitCode = 1;
    started = Date.now();
  }
}
