/** What the checks of RDS inside the lab share. */
import { createSocket } from 'udapl/rds';
import { shell } from '../verbs/support.js';

let lastHost = 10;

/** A new address of rxe0. Linux keeps its connections for ever, so a fresh one needs this. */
export async function newAddress(family = 4) {
  const host = ++lastHost;
  const address = family === 4 ? `192.0.2.${host}` : `2001:db8::${host}`;
  await shell(`ip addr add dev roce0 ${address}/${family === 4 ? '24' : '64 nodad'}`);
  return address;
}

/** Makes a check that gets a function to open sockets with, and closes them afterwards. */
function withSockets(check) {
  return async () => {
    const sockets = [];
    const open = async (address, options) => {
      const socket = createSocket(options);
      sockets.push(socket);
      await socket.bind({ address });
      return socket;
    };
    try {
      await check(open);
    } finally {
      for (const socket of sockets) socket.close();
    }
  };
}

export const eachWithSockets = (checks) =>
  Object.fromEntries(Object.entries(checks).map(([title, check]) => [title, withSockets(check)]));
