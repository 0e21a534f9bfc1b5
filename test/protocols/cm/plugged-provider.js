/** A provider over `soft` whose devices can be plugged in, pulled out and made to fail. */
import { getProvider, registerProvider } from 'udapl/provider';

const soft = getProvider('soft');

/** Each device has one loopback address. `wrap` may replace some of an open device's calls. */
export function pluggedProvider(t, wrap = () => ({})) {
  const addresses = new Map();
  const opened = new Map();
  const watchers = new Set();
  const changed = () => watchers.forEach((onChange) => onChange());
  const unregister = registerProvider({
    name: 'plugged',
    list: () =>
      [...addresses].map(([name, address]) => ({
        name,
        transport: 'software',
        ports: [{ number: 1, state: 'active', addresses: [address] }],
      })),
    watch(onChange) {
      watchers.add(onChange);
      return () => watchers.delete(onChange);
    },
    open(name, options, events) {
      const device = soft.open('soft', { ...options, address: addresses.get(name) }, events);
      opened.set(device, name);
      return Object.assign(device, { attributes: { ...device.attributes, name } }, wrap(device));
    },
  });
  t.teardown(unregister);
  return {
    watchers,
    plug(name, address) {
      addresses.set(name, address);
      changed();
    },
    pull(name) {
      addresses.delete(name);
      for (const [device, its] of opened) if (its === name) device.inject('device-removed');
      changed();
    },
  };
}
