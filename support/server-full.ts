/**
 * The private data with which a server that is full rejects a request. The DAT layer turns it into
 * the error's message.
 *
 *     | "uDfl" (4 bytes) | version: 1 | index in SHORTAGES |
 */
const MAGIC = [0x75, 0x44, 0x66, 0x6c, 1];

const SHORTAGES = {
  backlog: 'its backlog of unanswered requests is at its limit',
  resources: 'it has run out of descriptors or memory',
};

export type Shortage = keyof typeof SHORTAGES;

export function rejectionAsFull(shortage: Shortage): Uint8Array {
  return Uint8Array.of(...MAGIC, Object.keys(SHORTAGES).indexOf(shortage));
}

/**
 * Returns a clause for the client's error if `privateData` is from `rejectionAsFull`, and otherwise
 * `undefined`. Trailing padding is ignored.
 */
export function describeFull(privateData: Uint8Array | undefined): string | undefined {
  if (privateData === undefined || MAGIC.some((byte, i) => privateData[i] !== byte))
    return undefined;
  const shortage = Object.values(SHORTAGES).at(privateData[MAGIC.length]) ?? 'it gave no cause';
  return `the server is full: ${shortage}; try again later`;
}
