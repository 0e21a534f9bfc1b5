/** Prints what a machine is told whose kernel seems to have the device `rxe0`. */
import { once } from 'node:events';
import fs from 'node:fs';
import { syncBuiltinESMExports } from 'node:module';
import { listAdapters, openAdapter } from 'udapl';

const { readdirSync } = fs;
fs.readdirSync = (path, ...rest) =>
  path === '/sys/class/infiniband' ? ['rxe0'] : readdirSync(path, ...rest);
syncBuiltinESMExports();

const warned = once(process, 'warning');
openAdapter().close();
const [{ code, detail }] = await warned;
console.log(JSON.stringify({ adapters: listAdapters(), code, detail }));
