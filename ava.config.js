import { availableParallelism } from 'node:os';
import { quickOrFull } from './test/matrix.js';

export default {
  files: [
    'test/**/*.test.js',
    '!test/lab/**',
    '!test/package/**',
    // These repeat a suite in another configuration.
    ...quickOrFull(['!test/**/*.matrix.test.js'], []),
  ],
  // The adapter treats worker threads differently, so each file gets a process of its own.
  workerThreads: false,
  // One more than the cores, since many tests wait for timers.
  concurrency: availableParallelism() + 1,
  timeout: '3m',
  environmentVariables: {
    // Tests compare what their child processes print.
    FORCE_COLOR: '0',
    // No test uses TLS, and parsing certificates can double the time that Node takes to start.
    NODE_EXTRA_CA_CERTS: '',
  },
};
