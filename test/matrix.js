/**
 * `npm test` runs each behaviour in one configuration, with few repeats. With `FULL_MATRIX=1`,
 * as in CI, it runs every link, size and repeat.
 */
export const fullMatrix = Boolean(process.env.FULL_MATRIX);

/** Chooses a count, or a list of configurations, for the kind of run. */
export const quickOrFull = (quick, full) => (fullMatrix ? full : quick);
