/** Builds providers that are `soft` with something changed or observed. */
import { getProvider, registerProvider } from 'udapl/provider';

const soft = getProvider('soft');

/** Registers an adapter that is `soft` after `alter` has changed each device. */
export function variant(name, alter) {
  registerProvider({
    name,
    list: () => soft.list().map((info) => ({ ...info, name })),
    open(_name, options, events) {
      const device = soft.open('soft', options, events);
      alter(device);
      return device;
    },
  });
}

export function wrap(object, method, replace) {
  object[method] = replace(object[method].bind(object));
}

export const eachDomain = (alter) => (device) =>
  wrap(device, 'createDomain', (create) => () => {
    const domain = create();
    alter(domain);
    return domain;
  });

/** `change` is given the real events, and returns those to put in their place. */
export const withEvents = (change) =>
  eachDomain((domain) =>
    wrap(domain, 'createQueuePair', (create) => (options, events) => {
      const names = ['requestCompleted', 'receiveCompleted', 'established', 'ended'];
      const real = Object.fromEntries(names.map((name) => [name, events[name].bind(events)]));
      return create(options, { ...real, ...change(real) });
    }),
  );
