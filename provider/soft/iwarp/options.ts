import { inspect } from 'node:util';
import type { IwarpOptions } from '../../contract.js';
import { DatError } from '../../errors.js';
import { MAX_PAYLOAD, MIN_PAYLOAD } from './wire.js';

function refuse(name: string, expected: string, value: unknown): never {
  const message = `iwarp.${name} must be ${expected}, not ${inspect(value)}`;
  throw new DatError('DAT_INVALID_PARAMETER', message);
}

export function checkIwarpOptions(options: IwarpOptions | undefined): void {
  for (const name of ['extensions', 'crc'] as const) {
    const value = options?.[name];
    if (value !== undefined && typeof value !== 'boolean') refuse(name, 'true or false', value);
  }
  const size = options?.maxFrameSize ?? MAX_PAYLOAD;
  if (!Number.isInteger(size) || size < MIN_PAYLOAD || size > MAX_PAYLOAD) {
    refuse('maxFrameSize', `a whole number from ${MIN_PAYLOAD} to ${MAX_PAYLOAD}`, size);
  }
}
