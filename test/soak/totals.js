/** What a run has done: the survivor's visits, and the faults that were injected. */
import { printTable } from '../../dist/cli/terminal.js';

const format = (count) => count.toLocaleString('en');

/** `traffic` has each kind's totals, and `faults` each fault's count. */
export function printTotals(traffic, faults) {
  printTable(
    ['Traffic', 'Visits', 'Interrupted', 'Lost', 'Operation', 'Bytes checked'],
    Object.entries(traffic).map(([kind, { visits, interrupted, lost, bytes }]) => [
      kind,
      ...[visits, interrupted, lost].map(format),
      Object.keys(bytes),
      Object.values(bytes).map(format),
    ]),
  );
  printTable(
    ['Fault', 'Times'],
    Object.entries(faults).map(([fault, count]) => [fault, format(count)]),
  );
}

/** The operations that have had no byte checked, and the faults that were never injected. */
export function omissionsOf(traffic, faults) {
  const operations = Object.entries(traffic).flatMap(([kind, { bytes }]) =>
    Object.entries(bytes).map(([operation, count]) => [`${kind}, ${operation}`, count]),
  );
  return [...operations, ...Object.entries(faults)].flatMap(([name, count]) =>
    count > 0 ? [] : `Never happened: ${name}`,
  );
}
