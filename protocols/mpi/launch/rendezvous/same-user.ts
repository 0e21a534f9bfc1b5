/** What stands in for a secret on loopback, where the kernel knows who owns each socket. */
import type { Socket } from 'node:net';
import { readSystemFile } from '../../../../support/system-files.js';

const TABLES = ['/proc/net/tcp', '/proc/net/tcp6'];

/** Whether this user has the other end of a loopback connection. It is true if there is no table. */
export function isSameUser({ localPort = 0, remotePort = 0 }: Socket): boolean {
  const rows = TABLES.flatMap((path) => readSystemFile(path).split('\n').slice(1));
  if (rows.length === 0) return true;
  const portOf = (endpoint: string): number => parseInt(endpoint.split(':')[1], 16);
  // A socket with no inode has been closed, and shows as root's.
  const owners = rows
    .map((row) => row.trim().split(/ +/))
    .filter(([, local, remote]) => portOf(local) === remotePort && portOf(remote) === localPort)
    .flatMap(([, , , , , , , uid, , inode]) => (inode === '0' ? [] : Number(uid)));
  return owners.length > 0 && owners.every((uid) => uid === process.geteuid?.());
}
