import { performance } from 'node:perf_hooks';
import { DatError } from '../../dat/index.js';

/** An attempt that was refused, or had no route, fails well within this time. */
const UNANSWERED_MS = 5000;

/**
 * Connects to a rank however long it computes before it answers. A connection manager gives up
 * after about a minute, so an attempt that went unanswered is made again.
 */
export async function persist<T>(rank: number, attempt: () => Promise<T>): Promise<T> {
  for (let count = 1; ; count++) {
    const start = performance.now();
    try {
      return await attempt();
    } catch (error) {
      const isUnanswered = error instanceof DatError && error.reason !== undefined;
      if (!isUnanswered || performance.now() - start < UNANSWERED_MS) throw error;
      if (count > 1) continue;
      process.emitWarning(`Rank ${rank} is busy or out of reach; trying again: ${error.message}`);
    }
  }
}
