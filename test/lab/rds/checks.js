import onDevices from './on-devices.js';
import withKernel from './with-kernel.js';

/** By title, in the order in which they run. */
export const checks = { ...withKernel, ...onDevices };
