/** What a rank is given by its launcher; the first argument chooses what it does next. */
import { execFileSync } from 'node:child_process';
import { subscribe } from 'node:diagnostics_channel';
import { fileURLToPath } from 'node:url';
import { init } from 'udapl/mpi';

let port;
subscribe('udapl:open', ({ resource }) => {
  if (resource.kind === 'service-point') port = resource.port;
});

const world = await init();
const [action, ...rest] = process.argv.slice(2);
process.stdout.write(`rank ${world.rank} of`);
await world.barrier();
console.log(` ${world.size}`, JSON.stringify(rest));

if (action === 'child') {
  process.stdout.write(execFileSync(process.execPath, [fileURLToPath(import.meta.url)]));
} else if (action === 'again') {
  console.log((await init()) === world, await init({ adapter: 'soft' }).catch(({ code }) => code));
} else if (action === 'signal') {
  process.on('SIGINT', () => process.exit(5));
  process.on('SIGUSR2', () => void world.send('signalled', { to: world.rank }));
  await world.barrier();
  if (world.rank === 0) console.log(`ready on port ${port}`);
  console.log((await world.receive({ from: world.rank })).data);
} else if (action === 'flags') {
  console.log(typeof globalThis.gc, ...process.execArgv);
} else if (action === 'status') {
  await world.finalize();
  if (world.rank === 1) process.exit(42);
  setTimeout(() => console.log('finished'), 300);
}
