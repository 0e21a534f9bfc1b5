/**
 * Active messages on a reliable connection: eager and rendezvous transfer, and one ledger of
 * credit. The channel and MPI are built on it. It is not an entry point of the package.
 */
export { type Payload, snapshotPayload } from './copy.js';
export { costOf, Credit } from './credit.js';
export { dial } from './dial.js';
export { brokenError, detachedMemoryError } from './errors.js';
export { Listener } from './listener.js';
export type { ExposedMemory, Pinned, Registration } from './memory.js';
export { type Range, Ranges } from './ranges.js';
export { OneSidedCall } from './remote-access.js';
export type { BorrowedBuffer, Transfer } from './rendezvous-receiver.js';
export type { Outgoing } from './rendezvous-sender.js';
export { FLUSH } from './send-queue.js';
export type { MessageHandler, Session } from './session.js';
export { SessionZone } from './session-zone.js';
export { CHANNEL_OPTIONS, type ChannelOptions, checkSettings, type Settings } from './settings.js';
export type { Snapshots } from './snapshots.js';
export { FRAME_HEADER, FrameKind, frameSpan, LEAD_SIZE } from './wire.js';
