/** The ways in which programs/ending.js can end a thread, and how its process must then end. */
export const ENDINGS = [
  ['main', 'running out of work', { status: 0, stdout: '' }],
  ['main', 'process.exit()', { status: 0, stdout: '' }],
  ['main', 'an uncaught error', { status: 1, stdout: '' }],
  ['worker', 'terminate()', { status: 0, stdout: 'released' }],
  ['worker', 'process.exit()', { status: 0, stdout: 'released' }],
  ['worker', 'an uncaught error', { status: 0, stdout: 'released' }],
];
