/** The rate meter that the receivers of the datagram benchmarks share. */
import { performance } from 'node:perf_hooks';

export const SIZE = 64;
const WARM_UP_MS = 500;
const RUN_MS = 700;
const MESSAGES_PER_CLOCK = 1024;

/** Returns a function to call for each message. After a warm-up and a timed run it calls `done`. */
export function rateMeter(done: (perSecond: number) => void): () => void {
  let phase: 'idle' | 'warming' | 'timing' | 'done' = 'idle';
  let count = 0;
  let since = 0;
  return () => {
    if (++count % MESSAGES_PER_CLOCK !== 0 || phase === 'done') return;
    const now = performance.now();
    if (phase === 'timing') {
      if (now - since < RUN_MS) return;
      phase = 'done';
      done((count * 1000) / (now - since));
    } else if (phase === 'idle' || now - since >= WARM_UP_MS) {
      phase = phase === 'idle' ? 'warming' : 'timing';
      count = 0;
      since = now;
    }
  };
}
