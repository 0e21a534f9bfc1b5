/** UD queue pairs and service lookup over UDP: the parts that the device imports. */
export { SoftDestination } from './destination.js';
export { SoftDatagramQueuePair } from './queue-pair.js';
export { LookupService } from './service.js';
export { LIMITS as DATAGRAM_LIMITS } from './wire.js';
