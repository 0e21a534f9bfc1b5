/** InfiniBand, RoCE and iWARP devices, through libibverbs and librdmacm. */
import type { Provider } from '../contract.js';
import { VerbsDevice } from './device.js';
import { listAdapters } from './discovery.js';
import { watchDevices } from './watch.js';

export const verbsProvider: Provider = {
  name: 'verbs',
  list: listAdapters,
  watch: watchDevices,
  open: (adapter, options, events) => new VerbsDevice(adapter, options, events),
};
