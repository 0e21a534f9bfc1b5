/** Which adapter an address selects, among devices that are only listed. */
import test from 'ava';
import { registerProvider } from 'udapl/provider';
import { adapterFor } from '../../../dist/protocols/rds/device.js';

delete process.env.UDAPL_ADAPTER;

const device = (name, address, problem) => ({
  name,
  transport: 'roce',
  ports: [{ number: 1, state: problem ? 'down' : 'active', addresses: [address] }],
  problem,
});

test('an address selects its device, and only a usable device rules out the default', (t) => {
  const devices = [device('dead0', '192.0.2.1', 'port 1 is down')];
  t.teardown(registerProvider({ name: 'listed', list: () => devices, open: () => t.fail() }));
  t.is(adapterFor('192.0.2.9'), undefined);
  devices.push(device('live0', '192.0.2.2'));
  t.is(adapterFor('192.0.2.2'), '192.0.2.2');
  t.is(adapterFor('127.0.0.1'), 'soft');
  t.throws(() => adapterFor('192.0.2.9'), {
    code: 'DAT_INVALID_ADDRESS',
    message: /: live0 has 192\.0\.2\.2\. .* the socket the adapter 'soft'/,
  });
});
