import { discoverFabric, openMadDevice } from 'udapl/mad';

const device = openMadDevice();
const port = device.port();

// @ts-expect-error parameter of type 'MadPort'
await discoverFabric(device);
// @ts-expect-error Property 'managementClass' is missing
await port.request({ lid: 1 }, { attribute: 0x11 });
// @ts-expect-error Expected 2-3 arguments
await port.portCounters({ lid: 1 });

// Subnet management goes by LID or by directed route, never by GID.
await port.request({ gid: 'fe80::1' }, { managementClass: 0x09, attribute: 0x10 });
// @ts-expect-error 'gid' does not exist
await port.nodeInfo({ gid: 'fe80::1' });

// 64-bit values are bigints.
// @ts-expect-error Type 'number' is not assignable to type 'bigint
await port.nodeInfo({ lid: 1 }, { managementKey: 1 });
// @ts-expect-error Type 'bigint' is not assignable to type 'number'
const words: number = (await port.extendedPortCounters({ lid: 1 }, 1)).wordsSent;

// @ts-expect-error Type '"ignored"' is not assignable
device.serve({ managementClass: 0x09, handler: () => 'ignored' });
