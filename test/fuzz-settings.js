/** Short and repeatable unless FUZZ_RUNS and FUZZ_SEED say otherwise. It suits `fc.assert`. */
export const fuzzSettings = (defaultRuns) => ({
  numRuns: wholeNumber('FUZZ_RUNS', defaultRuns),
  seed: wholeNumber('FUZZ_SEED', 1),
});

/** A misspelt count must not pass as no runs at all. */
function wholeNumber(name, fallback) {
  const text = process.env[name] || `${fallback}`;
  if (/^\d{1,9}$/.test(text)) return Number(text);
  throw new Error(`${name} must be a whole number of up to nine digits, not ${text}`);
}
