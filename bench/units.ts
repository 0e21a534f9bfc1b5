/** The units in which a figure can be compared with a peer's. */

interface Sense {
  readonly isHigherBetter: boolean;
  /** The words that follow a factor, as in "2 × faster". */
  readonly better: string;
  readonly worse: string;
}

const TIME: Sense = { isHigherBetter: false, better: 'faster', worse: 'slower' };
const RATE: Sense = { ...TIME, isHigherBetter: true };
const cost = (resource: string): Sense => ({
  isHigherBetter: false,
  better: `less ${resource}`,
  worse: `more ${resource}`,
});

export const UNITS = {
  ns: TIME,
  µs: TIME,
  ms: TIME,
  s: TIME,
  'messages/s': RATE,
  'calls/s': RATE,
  'items/s': RATE,
  'MiB/s': RATE,
  KiB: cost('memory'),
  '% of a core': cost('CPU'),
};

export type Unit = keyof typeof UNITS;
