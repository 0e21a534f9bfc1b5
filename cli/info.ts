/** `udapl info`: the adapters of this machine, and what each can do, like ibv_devinfo. */
import { Command } from 'commander';
import {
  type AdapterAttributes,
  type AdapterInfo,
  DatError,
  listAdapters,
  openAdapter,
} from '../dat/index.js';
import { printable } from '../support/printable.js';
import { printJson, printTable } from './terminal.js';

type Description = AdapterInfo & { readonly attributes?: AdapterAttributes };

export function infoCommand(): Command {
  return new Command('info')
    .description('list the adapters and what each can do')
    .option('--json', 'print JSON')
    .action(({ json }: { json?: boolean }) => {
      const adapters = listAdapters().map(describe);
      if (json) printJson({ adapters });
      else print(adapters);
    });
}

function describe(info: AdapterInfo): Description {
  if (info.problem !== undefined) return info;
  try {
    const adapter = openAdapter(info.name);
    adapter.close();
    return { ...info, attributes: adapter.attributes };
  } catch (error) {
    if (!(error instanceof DatError)) throw error;
    return { ...info, problem: error.message };
  }
}

function print(adapters: Description[]): void {
  printTable(
    ['Adapter', 'Transport', 'Port', 'State', 'Interface', 'MTU', 'Addresses'],
    adapters.flatMap(({ name, transport, ports }) =>
      ports.map((port) => [
        name,
        transport,
        `${port.number}`,
        port.state,
        port.interface ?? '',
        `${port.mtu ?? ''}`,
        port.addresses,
      ]),
    ),
  );
  const usable = adapters.flatMap(({ attributes }) => attributes ?? []);
  if (usable.length > 0) printAttributes(usable);
  for (const { name, problem } of adapters) {
    if (problem !== undefined) console.log(printable(`${name} cannot be used: ${problem}`));
  }
}

function printAttributes(adapters: AdapterAttributes[]): void {
  const keys = [...new Set(adapters.flatMap(Object.keys))] as (keyof AdapterAttributes)[];
  printTable(
    ['Attribute', ...adapters.map(({ name }) => name)],
    keys
      .filter((key) => key !== 'name' && key !== 'transport')
      .map((key) => [key, ...adapters.map((attributes) => cell(attributes[key]))]),
  );
}

function cell(value: AdapterAttributes[keyof AdapterAttributes]): string | string[] {
  if (typeof value === 'boolean' || value === undefined) return value ? 'yes' : 'no';
  if (typeof value !== 'object') return `${value}`;
  if ('maxSize' in value) return `up to ${value.maxSize} bytes`;
  return Object.entries(value).map(([name, limit]) => `${name} ${limit}`);
}
