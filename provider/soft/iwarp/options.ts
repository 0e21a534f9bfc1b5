import { checkBoolean, checkInteger, checkOptions } from '../../arguments.js';
import type { IwarpOptions } from '../../contract.js';
import { MAX_PAYLOAD, MIN_PAYLOAD } from './wire.js';

export function checkIwarpOptions(options: IwarpOptions = {}): void {
  checkOptions('iwarp', options, ['extensions', 'crc', 'maxFrameSize']);
  const { extensions = true, crc = false, maxFrameSize = MAX_PAYLOAD } = options;
  checkBoolean('iwarp.extensions', extensions);
  checkBoolean('iwarp.crc', crc);
  checkInteger('iwarp.maxFrameSize', maxFrameSize, MIN_PAYLOAD, MAX_PAYLOAD);
}
