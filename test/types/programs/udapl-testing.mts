import { openAdapter } from 'udapl';
import { breakEndpoint, conformanceCases, injectFault, runConformance } from 'udapl/testing';

const ia = openAdapter('soft');

// @ts-expect-error parameter of type 'DeviceChange'
injectFault(ia, 'cable-cut');
// @ts-expect-error parameter of type 'InterfaceAdapter'
injectFault('soft', 'port-down');
// @ts-expect-error parameter of type 'Endpoint'
breakEndpoint(ia.createProtectionZone().createDatagramEndpoint());

// The suite opens the adapter itself, by name, and yields its results one at a time.
// @ts-expect-error parameter of type 'string'
runConformance(ia);
// @ts-expect-error '[Symbol.iterator]()' method
for (const result of runConformance('soft')) console.log(result);
// @ts-expect-error Type '"host"' is not assignable
runConformance('soft', { peer: 'host' });
// @ts-expect-error Property 'push' does not exist
conformanceCases.push('mine');
