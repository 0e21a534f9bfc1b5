/** What every command needs to read its arguments and talk to a terminal. */
import Table from 'cli-table3';
import { InvalidArgumentError } from 'commander';

/** A failure that the user can act on. It is printed without a stack trace. */
export class CommandError extends Error {}

const escape = (character: string): string =>
  character
    .split('')
    .map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`)
    .join('');

/** Spells out control characters, so that text from a peer or a device cannot drive the terminal. */
export function printable(text: string): string {
  return text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, escape);
}

export function printJson(value: unknown): void {
  console.log(JSON.stringify(value, undefined, 2).split('\n').map(printable).join('\n'));
}

/** A cell that is a list takes a line for each entry. */
export function printTable(head: string[], rows: (string | readonly string[])[][]): void {
  const table = new Table({ head, style: { head: [], border: [], compact: true } });
  table.push(...rows.map((row) => row.map((cell) => [cell].flat().map(printable).join('\n'))));
  console.log(table.toString());
}

/** A parser for an option that is a whole number. */
export function integerBetween(min: number, max: number): (text: string) => number {
  return (text) => {
    const value = /^\d+$/.test(text) ? Number(text) : NaN;
    if (value >= min && value <= max) return value;
    throw new InvalidArgumentError(`It must be a whole number from ${min} to ${max}.`);
  };
}
