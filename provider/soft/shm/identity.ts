/**
 * Checks that the peer on a Unix socket is the same user. The user id is this link's trust
 * boundary.
 */
import { peerCredentials } from '../../../ffi/libc/unix-socket.js';
import { readSystemFile } from '../../../support/system-files.js';

const DEFAULT_OVERFLOW_UID = 65534;
const MAPS_EVERY_UID = /^0\s+0\s+4294967295$/;

let overflowUid: number | undefined;

/**
 * Whether a uid may stand for several users: in a user namespace, the kernel reports every unmapped
 * user as the overflow uid.
 */
function isAmbiguous(uid: number): boolean {
  overflowUid ??= Number(readSystemFile('/proc/sys/kernel/overflowuid') || DEFAULT_OVERFLOW_UID);
  return uid === overflowUid && !MAPS_EVERY_UID.test(readSystemFile('/proc/self/uid_map'));
}

/**
 * Returns `undefined` if the peer is this user, and otherwise the reason, as a clause for an error
 * message. Any user can bind or connect to any abstract name, so only SO_PEERCRED is trusted.
 */
export function whyUntrusted(socket: number): string | undefined {
  const { uid } = peerCredentials(socket);
  if (uid !== process.geteuid?.()) return 'the other end of its socket is another user';
  if (!isAmbiguous(uid)) return undefined;
  return `the peer's user id is ${uid}, which stands for any user that this namespace does not map`;
}
