/** Registers the providers that the tests here run the suite on. Peers preload it too. */
import { getProvider, registerProvider } from 'udapl/provider';
import { tracingProvider } from '../../dist/examples/tracing-provider.js';
import { eachDomain, variant, withEvents, wrap } from './variants.js';

/** The newest lines of the trace of "traced-soft". */
export const trace = [];
registerProvider(
  tracingProvider(getProvider('soft'), (line) => {
    if (trace.push(line) > 2000) trace.splice(0, 1000);
  }),
);

// The contract allows this: a device may report `established` after the first completions.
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
