/** Imports each entry point that is an argument, and prints how each first call fails. */
import { firstValueFrom } from 'rxjs';

const CALLS = {
  udapl: {
    openAdapter: ({ openAdapter }) => openAdapter(),
    'openAdapter by name': ({ openAdapter }) => openAdapter('soft'),
    listAdapters: ({ listAdapters }) => listAdapters(),
    watchAdapters: ({ watchAdapters }) => firstValueFrom(watchAdapters()),
  },
  'udapl/channel': {
    listen: ({ listen }) => listen(),
    connect: ({ connect }) => connect({ port: 1 }),
    connect$: ({ connect$ }) => firstValueFrom(connect$({ port: 1 })),
  },
  'udapl/rpc': {
    serve: ({ serve }) => serve({ method() {} }),
    connect: ({ connect }) => connect({ port: 1 }),
    connectPool: ({ connectPool }) => connectPool([{ port: 1 }]),
  },
  'udapl/rds': { createSocket: ({ createSocket }) => createSocket() },
  'udapl/cm': { createId: ({ createId }) => createId() },
  'udapl/mad': {
    listMadDevices: ({ listMadDevices }) => listMadDevices(),
    openMadDevice: ({ openMadDevice }) => openMadDevice(),
  },
  'udapl/mpi': { init: ({ init }) => init() },
  'udapl/provider': { open: ({ getProvider }) => getProvider('soft').open('soft', {}, {}) },
  'udapl/testing': { runConformance: ({ runConformance }) => runConformance().next() },
};

const errors = {};
for (const specifier of process.argv.slice(2)) {
  const module = await import(specifier);
  for (const [name, call] of Object.entries(CALLS[specifier])) {
    try {
      await call(module);
      errors[`${specifier} ${name}`] = {};
    } catch ({ code, message }) {
      errors[`${specifier} ${name}`] = { code, message };
    }
  }
}
console.log(JSON.stringify(errors));
