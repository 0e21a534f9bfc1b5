/**
 * `npm test` runs each behaviour in one configuration, with few repeats. CI, or `FULL_MATRIX=1`,
 * runs every link, size and repeat.
 */
export const fullMatrix = Boolean(process.env.CI || process.env.FULL_MATRIX);

/** Chooses a count, or a list of configurations, for the kind of run. */
export const quickOrFull = (quick, full) => (fullMatrix ? full : quick);
