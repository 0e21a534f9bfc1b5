export const zeroes = (names) => Object.fromEntries(names.map((name) => [name, 0]));

/** The totals of one kind of traffic. */
export const newTotals = (operations) => ({
  visits: 0,
  interrupted: 0,
  lost: 0,
  bytes: zeroes(operations),
});
