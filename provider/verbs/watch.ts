/**
 * Detects changes of devices, ports and addresses by polling sysfs, and only while there is a
 * watcher. The kernel's own device notifications do not reach a container.
 */
import { statSync } from 'node:fs';
import { networkInterfaces } from 'node:os';
import { Timer } from '../../runtime/timers.js';
import { listSystemFolder, readSystemFile } from '../../support/system-files.js';
import { KERNEL_DEVICES, kernelDevices } from './discovery.js';

const INTERVAL_MS = 500;

function describeDevice(name: string): unknown {
  const ports = `${KERNEL_DEVICES}/${name}/ports`;
  const states = listSystemFolder(ports).map((port) => readSystemFile(`${ports}/${port}/state`));
  // A device that is deleted and added again keeps its name, but not its inode.
  return [name, statSync(ports, { throwIfNoEntry: false })?.ino, states];
}

function fingerprint(): string {
  const devices = kernelDevices().map(describeDevice);
  return devices.length === 0 ? '' : JSON.stringify([devices, networkInterfaces()]);
}

export function watchDevices(onChange: () => void): () => void {
  let last = fingerprint();
  let settling = false;
  const timer = Timer.every(INTERVAL_MS, () => {
    const now = fingerprint();
    const changed = now !== last;
    // A new device's /dev node and GIDs appear a little later, so each change is reported twice.
    if (changed || settling) onChange();
    settling = changed;
    last = now;
  }).unref();
  return () => timer.cancel();
}
