export default {
  files: ['test/**/*.test.js', '!test/lab/**', '!test/package/**'],
  // The adapter treats worker threads differently, so each file gets a process of its own.
  workerThreads: false,
  timeout: '3m',
};
