/** Registers the providers that the tests here run the suite on. Peers preload it too. */
import { getProvider, registerProvider } from 'udapl/provider';
import { tracingProvider } from '../../dist/examples/tracing-provider.js';

const soft = getProvider('soft');

/** The newest lines of the trace of "traced-soft". */
export const trace = [];
registerProvider(
  tracingProvider(soft, (line) => {
    if (trace.push(line) > 2000) trace.splice(0, 1000);
  }),
);

/** Registers an adapter that is `soft` after `alter` has changed each device. */
function variant(name, alter) {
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

function wrap(object, method, replace) {
  object[method] = replace(object[method].bind(object));
}

const eachDomain = (alter) => (device) =>
  wrap(device, 'createDomain', (create) => () => {
    const domain = create();
    alter(domain);
    return domain;
  });

/** `change` is given the real events, and returns those to put in their place. */
const withEvents = (change) =>
  eachDomain((domain) =>
    wrap(domain, 'createQueuePair', (create) => (options, events) => {
      const names = ['requestCompleted', 'receiveCompleted', 'established', 'ended'];
      const real = Object.fromEntries(names.map((name) => [name, events[name].bind(events)]));
      return create(options, { ...real, ...change(real) });
    }),
  );

// Within the contract: as on a device whose handshake ends on a slower path than its data.
variant(
  'late-handshake',
  withEvents((real) => {
    let announce;
    return {
      established(info) {
        const timer = setTimeout(() => announce(), 10);
        announce = () => {
          clearTimeout(timer);
          announce = () => undefined;
          real.established(info);
        };
      },
      ended(end) {
        announce?.();
        real.ended(end);
      },
    };
  }),
);

variant('no-faults', (device) => (device.inject = undefined));

// The rest are faulty.
variant(
  'wrong-lengths',
  withEvents((real) => ({
    receiveCompleted: (id, status, length) => real.receiveCompleted(id, status, length & ~1),
  })),
);

variant(
  'never-receives',
  withEvents(() => ({ receiveCompleted: () => undefined })),
);

variant(
  'grants-all',
  eachDomain((domain) =>
    wrap(domain, 'register', (register) => (memory, options) => {
      return register(memory, { ...options, access: 15 });
    }),
  ),
);

variant('dirty-memory', (device) =>
  wrap(device, 'allocate', (allocate) => (length) => {
    const allocation = allocate(length);
    allocation.bytes[length - 1] = 1;
    return allocation;
  }),
);
