/** The entry point of a peer's worker thread or process. Its arguments are modules to preload. */
import { parentPort } from 'node:worker_threads';
import { serve } from './server.js';

for (const module of process.argv.slice(2)) await import(module);

if (parentPort === null) {
  const handle = serve((reply) => process.send?.(reply));
  process.on('message', handle).on('disconnect', () => process.exit());
} else {
  const port = parentPort;
  const handle = serve((reply) => port.postMessage(reply));
  port.on('message', (command: Parameters<typeof handle>[0] | 'exit') => {
    if (command === 'exit') process.exit();
    handle(command);
  });
}
