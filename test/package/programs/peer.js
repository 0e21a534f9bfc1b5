/** With no argument, prints its ports and serves until its input ends. Given ports, it is the client. */
import { startServers, useServers } from './traffic.js';

const [ports] = process.argv.slice(2);
if (ports === undefined) {
  const servers = await startServers();
  console.log(JSON.stringify(servers.ports));
  process.stdin.on('end', servers.close).resume();
} else {
  await useServers(JSON.parse(ports), process.env.UDAPL_LINKS);
}
