/** Datagrams over UDP: what the device needs of them. */
export { SoftDestination } from './destination.js';
export { SoftDatagramQueuePair } from './queue-pair.js';
export { LookupService } from './service.js';
export { LIMITS as DATAGRAM_LIMITS } from './wire.js';
