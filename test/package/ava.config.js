export default {
  files: ['test/package/*.test.js'],
  // An install from git fetches the development tools, and builds the package.
  timeout: '10m',
};
