import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import test from 'ava';

// Unoptimised code loads a boxed number from a field that V8 has made a double, so `%IsSmi` shows
// the field's representation.
const program = `
  import { firstValueFrom } from 'rxjs';
  import { openAdapter } from 'udapl';
  const boxed = (integer) => new Float64Array([integer + 0.5])[0] - 0.5;
  const ia = openAdapter('soft');
  const pz = ia.createProtectionZone();
  const region = pz.allocate(boxed(4096));
  const segment = region.segment(boxed(8), boxed(8));
  const [client, server] = [pz.createEndpoint(), pz.createEndpoint()];
  const received = server.receive(segment);
  const listener = ia.listen();
  firstValueFrom(listener.requests$).then((request) => request.accept(server));
  await client.connect({ port: listener.port });
  const [sent, got] = await Promise.all([client.send(segment), received]);
  const isSmi = (number) => %IsSmi(number);
  console.log(isSmi(boxed(8)), isSmi(segment.offset), isSmi(segment.length), isSmi(sent.length), isSmi(got.length));
  ia.close();
`;

test('a boxed size does not box the lengths on the data path', async (t) => {
  const flags = ['--allow-natives-syntax', '--input-type=module', '--eval', program];
  const { stdout } = await promisify(execFile)(process.execPath, flags);
  t.is(stdout.trim(), 'false true true true true');
});
