import { checkBoolean, checkInteger, readOptions } from '../../../support/arguments.js';
import type { IwarpOptions } from '../../contract.js';
import { MAX_PAYLOAD, MIN_PAYLOAD } from './wire.js';

/** Validates the `iwarp` option of `openAdapter`, and returns a plain copy. */
export function checkIwarpOptions(given: IwarpOptions = {}): IwarpOptions {
  const options = readOptions('iwarp', given, ['extensions', 'crc', 'maxFrameSize']);
  const { extensions = true, crc = false, maxFrameSize = MAX_PAYLOAD } = options;
  checkBoolean('iwarp.extensions', extensions);
  checkBoolean('iwarp.crc', crc);
  checkInteger('iwarp.maxFrameSize', maxFrameSize, MIN_PAYLOAD, MAX_PAYLOAD);
  return options;
}
