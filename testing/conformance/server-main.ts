/** The entry point of a peer's worker thread or process. Its arguments are modules to preload. */
import { parentPort } from 'node:worker_threads';
import { serve } from './server.js';

for (const module of process.argv.slice(2)) await import(module);

if (parentPort === null) {
  const obey = serve((reply) => process.send?.(reply));
  process.on('message', obey).on('disconnect', () => process.exit());
} else {
  const port = parentPort;
  const obey = serve((reply) => port.postMessage(reply));
  port.on('message', (order: Parameters<typeof obey>[0] | 'exit') => {
    if (order === 'exit') process.exit();
    obey(order);
  });
}
