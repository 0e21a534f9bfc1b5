/** Separates the errors that a killed peer causes, which are expected, from real faults. */
import { DatError } from 'udapl';

/** Far longer than anything takes on a machine that is merely busy. */
export const STALL_MS = 120_000;

const LOST_WORK = ['flushed', 'transport'];

export const isLoss = (error) =>
  error instanceof DatError &&
  (error.status === undefined
    ? error.reason !== undefined || error.code === 'DAT_ABORT'
    : LOST_WORK.includes(error.status));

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
