/** The software device's limits, which are the same on every link. */
export const MAX_QUEUE_DEPTH = 1 << 16;
export const MAX_SEGMENTS = 16;
export const MAX_READS = 128;
export const MAX_MESSAGE_SIZE = 2 ** 31 - 1;
/** MPA allows 508 bytes of private data, but the kernel's siw fails with more than this. */
export const MAX_PRIVATE_DATA = 251;
