/** Where the soak's processes find each other on one host, and where the ranks of a job meet. */
import { randomBytes, randomInt } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:net';

/**
 * An address that nobody else listens on, so that a reconnect to a killed peer's port reaches no
 * stranger.
 */
export const privateLoopback = () =>
  `127.${randomInt(1, 255)}.${randomInt(256)}.${randomInt(1, 255)}`;

/** The variables that start a job with no launcher, apart from `RANK`. Rank 0 is on this host. */
export async function jobVariables(size, address = privateLoopback()) {
  const server = createServer().listen(0, address);
  await once(server, 'listening');
  const { port } = server.address();
  await once(server.close(), 'close');
  return {
    WORLD_SIZE: size,
    MASTER_ADDR: address,
    MASTER_PORT: port,
    UDAPL_MPI_SECRET: randomBytes(16).toString('hex'),
  };
}
