/**
 * The "embarrassingly parallel" kernel of the NAS benchmarks, class S: 2^24 pairs of uniform
 * numbers are turned into Gaussian ones, whose sums are known.
 *
 *     udapl run -n 4 dist/examples/mpi-ep.js
 */
import { init } from 'udapl/mpi';

const PAIRS = 2 ** 24;
const PUBLISHED = [-3.24783465203474e3, -6.958407078382297e3];
const TOLERANCE = 1e-8;

/** The benchmark's generator: x ← 5^13 x mod 2^46, in two halves so that no bit is lost. */
const SEED = 271828183n;
const MULTIPLIER = 5n ** 13n;
const HALF = 2 ** 23;
const [A_HIGH, A_LOW] = halves(MULTIPLIER);

function halves(x: bigint): number[] {
  return [Number(x >> 23n) | 0, Number(BigInt.asUintN(23, x)) | 0];
}

class Uniform {
  private high: number;
  private low: number;

  /** Jumps ahead by repeated squaring, so each rank starts at its own part of the one sequence. */
  constructor(skip: number) {
    let x = SEED;
    for (let power = MULTIPLIER; skip > 0; skip >>>= 1, power = BigInt.asUintN(46, power * power)) {
      if (skip & 1) x = BigInt.asUintN(46, x * power);
    }
    [this.high, this.low] = halves(x);
  }

  /** Returns a number between -1 and 1. */
  next(): number {
    const { high, low } = this;
    const carry = ((A_LOW * low) / HALF) | 0;
    this.high = (Math.imul(A_HIGH, low) + Math.imul(A_LOW, high) + carry) & (HALF - 1);
    this.low = Math.imul(A_LOW, low) & (HALF - 1);
    return (this.high * HALF + this.low) / 2 ** 45 - 1;
  }
}

/** Marsaglia's polar method. `counts` has the pairs in each square ring around the origin. */
function tabulate(first: number, end: number): { sums: Float64Array; counts: Uint32Array } {
  const uniform = new Uniform(2 * first);
  const sums = new Float64Array(2);
  const counts = new Uint32Array(10);
  for (let pair = first; pair < end; pair++) {
    const x = uniform.next();
    const y = uniform.next();
    const t = x * x + y * y;
    if (t > 1) continue;
    const factor = Math.sqrt((-2 * Math.log(t)) / t);
    sums[0] += x * factor;
    sums[1] += y * factor;
    counts[(Math.max(Math.abs(x), Math.abs(y)) * factor) | 0]++;
  }
  return { sums, counts };
}

const world = await init();
const edge = (rank: number): number => Math.floor((PAIRS * rank) / world.size);
const own = tabulate(edge(world.rank), edge(world.rank + 1));
const sums = await world.allReduce(own.sums, 'sum');
const counts = await world.allReduce(own.counts, 'sum');

if (world.rank === 0) {
  console.log(`EP class S: ${world.size} ranks on ${world.adapter}`);
  console.log(`sums ${[...sums].map((sum) => sum.toExponential(15)).join(' ')}`);
  console.log(`counts ${counts.join(' ')}`);
  if (!sums.every((sum, i) => Math.abs(sum / PUBLISHED[i] - 1) <= TOLERANCE)) {
    throw new Error(`The sums should be ${PUBLISHED.join(' and ')}`);
  }
  console.log('The sums agree with the published ones');
}
await world.finalize();
