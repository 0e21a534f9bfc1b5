/** Tells the errors that a lost peer causes from those that are faults. */
import { DatError } from 'udapl';

/** Far longer than anything takes on a machine that is merely busy. */
export const PATIENCE_MS = 120_000;

const LOST_WORK = ['flushed', 'transport'];

export const isLoss = (error) =>
  error instanceof DatError &&
  (error.status === undefined
    ? error.reason !== undefined || error.code === 'DAT_ABORT'
    : LOST_WORK.includes(error.status));

/** Any other error goes unhandled, which ends the process. */
export function ignoreLoss(error) {
  if (!isLoss(error)) throw error;
}

/** Fails with `complaint` if the promise stalls. */
export function inTime(promise, complaint, cause) {
  let timer;
  const late = new Promise((_, reject) => {
    timer = setTimeout(() => reject(new Error(complaint, { cause })), PATIENCE_MS);
  });
  return Promise.race([promise, late]).finally(() => clearTimeout(timer));
}
