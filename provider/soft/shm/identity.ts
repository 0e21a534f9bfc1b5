/** Whether the other end of a socket is this user, which is the trust boundary of the link. */
import { peerCredentials } from '../../../ffi/libc/unix-socket.js';
import { readSystemFile } from '../../../support/system-files.js';

const DEFAULT_OVERFLOW_UID = 65534;
const MAPS_EVERY_UID = /^0\s+0\s+4294967295$/;

let overflowUid: number | undefined;

/** In a user namespace, the kernel reports every user that has no id there as the overflow id. */
function isAmbiguous(uid: number): boolean {
  overflowUid ??= Number(readSystemFile('/proc/sys/kernel/overflowuid') || DEFAULT_OVERFLOW_UID);
  return uid === overflowUid && !MAPS_EVERY_UID.test(readSystemFile('/proc/self/uid_map'));
}

/**
 * Why the peer is not known to be this user, as a clause; nothing if it is. Any user can take or
 * call any abstract name, so only the kernel's word counts.
 */
export function whyUntrusted(socket: number): string | undefined {
  const { uid } = peerCredentials(socket);
  if (uid !== process.geteuid?.()) return 'the other end of its socket is another user';
  if (!isAmbiguous(uid)) return undefined;
  return `the peer's user id is ${uid}, which stands for any user that this namespace does not map`;
}
