/** Faults on demand, so that an application's handlers can be tested without pulling cables. */
import { DatError, type DeviceChange, Endpoint, InterfaceAdapter } from '../dat/index.js';
import { checkChoice, invalidParameter } from '../support/arguments.js';

const FAULTS: readonly DeviceChange[] = [
  'port-down',
  'port-up',
  'address-changed',
  'device-failed',
  'device-removed',
];

/** Simulates a device event on a software adapter. The adapter reports it asynchronously. */
export function injectFault(adapter: InterfaceAdapter, fault: DeviceChange): void {
  if (!(adapter instanceof InterfaceAdapter)) {
    throw invalidParameter('adapter', 'an interface adapter', adapter);
  }
  checkChoice('fault', fault, FAULTS);
  adapter.checkUsable();
  if (adapter.device.inject === undefined) {
    const message = `Faults cannot be injected into ${adapter.name}; test on openAdapter('soft')`;
    throw new DatError('DAT_MODEL_NOT_SUPPORTED', message);
  }
  adapter.device.inject(fault);
}

/**
 * Breaks one connection, on any adapter, as a transport error would. The endpoint reports it
 * asynchronously.
 */
export function breakEndpoint(endpoint: Endpoint): void {
  if (!(endpoint instanceof Endpoint)) throw invalidParameter('endpoint', 'an endpoint', endpoint);
  endpoint.connection.expectState('breakEndpoint', 'connected', 'disconnect-pending');
  endpoint.connection.ended({ reason: 'broken', detail: 'a test broke it on purpose' });
}
