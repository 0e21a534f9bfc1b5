/** PMI-1 on the wire: lines of `key=value` words, of which the first is `cmd`. */
import { DatError } from '../../../dat/index.js';

export type Fields = ReadonlyMap<string, string>;

/** The limits of MPICH's launcher, which `udapl run` shares. */
export const MAX_KEY = 64;
export const MAX_VALUE = 1024;
export const MAX_LINE = 2048;

export function protocolError(detail: string): DatError {
  return new DatError('DAT_DTO_ERR_BAD_RESPONSE', `Not PMI-1: ${detail}`);
}

/** Formats a command. The values must hold no space and no line break; see `encodeText`. */
export function formatLine(cmd: string, fields: Record<string, string | number> = {}): string {
  const words = Object.entries({ cmd, ...fields }).map(([key, value]) => `${key}=${value}`);
  return `${words.join(' ')}\n`;
}

function parseLine(line: string): Fields {
  if (!line.startsWith('cmd=')) throw protocolError('a line does not start with cmd=');
  const fields = new Map<string, string>();
  // A launcher's `msg` may contain spaces, so words without `=` are skipped.
  for (const [, key, value] of line.matchAll(/(?:^| )([^ =]+)=([^ ]*)/g)) {
    if (!fields.has(key)) fields.set(key, value);
  }
  return fields;
}

/** Parses a field as an integer. Returns `undefined` if it is missing or is not one. */
export function integerOf(text: string | undefined): number | undefined {
  return text !== undefined && /^-?\d{1,9}$/.test(text) ? Number(text) : undefined;
}

/** Encodes any text as one value, truncated to `MAX_VALUE`. */
export function encodeText(text: string): string {
  return Buffer.from(text).toString('base64url').slice(0, MAX_VALUE);
}

export function decodeText(value = ''): string {
  return Buffer.from(value, 'base64url').toString();
}

/** Splits a stream into lines, and buffers at most one. */
export class LineReader {
  private rest = '';

  /** Throws at the first line that is too long or malformed. */
  *read(chunk: Buffer): Generator<Fields> {
    const lines = (this.rest + chunk.toString('latin1')).split('\n');
    this.rest = lines.pop() as string;
    for (const line of lines) yield parseLine(checkLength(line));
    checkLength(this.rest);
  }
}

function checkLength(line: string): string {
  if (line.length < MAX_LINE) return line;
  throw protocolError(`a line is longer than ${MAX_LINE} bytes`);
}
