/** Separates the errors that a killed peer causes, which are expected, from real faults. */
import { DatError } from 'udapl';

/** Far longer than anything takes on a machine that is merely busy. */
export const STALL_MS = 120_000;

const LOST_WORK = ['flushed', 'transport'];

export function isLoss(error) {
  if (!(error instanceof DatError)) return false;
  if (error.status !== undefined) return LOST_WORK.includes(error.status);
  // RPC's remote memory has one code for all the reasons why it is no longer valid.
  if (error.code === 'DAT_INVALID_HANDLE') return error.message.endsWith('connection has ended');
  return error.reason !== undefined || error.code === 'DAT_ABORT';
}

/** Rethrows any other error. That goes unhandled, which ends the process. */
export function ignoreLoss(error) {
  if (!isLoss(error)) throw error;
}

/** Rejects with `message` if the promise has not settled after STALL_MS. */
export function failIfStalled(promise, message, cause) {
  let timer;
  const late = new Promise((_, reject) => {
    timer = setTimeout(() => reject(new Error(message, { cause })), STALL_MS);
  });
  return Promise.race([promise, late]).finally(() => clearTimeout(timer));
}
