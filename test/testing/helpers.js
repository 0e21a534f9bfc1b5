import { conformanceCases, runConformance } from 'udapl/testing';

export const preload = new URL('./providers.js', import.meta.url);

export const casesLike = (pattern) => conformanceCases.filter((name) => pattern.test(name));

export async function resultsOf(adapter, options) {
  const results = [];
  for await (const result of runConformance(adapter, options)) results.push(result);
  return results;
}

export const notPassed = (results) => results.filter(({ outcome }) => outcome !== 'passed');
