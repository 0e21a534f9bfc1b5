export default {
  files: ['test/lab/*.test.js'],
  // Two guests already fill two cores, so one lab runs at a time.
  concurrency: 1,
  serial: true,
  workerThreads: false,
  timeout: '10m',
};
