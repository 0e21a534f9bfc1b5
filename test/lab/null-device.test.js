import { measureNullDevice, withNullDevice } from '../../dist/bench/null-device/index.js';
import { runProgram } from '../dat/helpers.js';
import { testWith } from './lab.js';

const test = testWith('gcc', 'libibverbs-dev', 'librdmacm-dev');

test('millions of posts and completions on verbs collect no garbage', async (t) => {
  t.is((await measureNullDevice()).collections, 0);
});

test('memory is protected from forks where the kernel needs that, and only there', (t) =>
  withNullDevice(async (env) => {
    const stateWith = async (env) => (await runProgram('fork-protection', [], { env })).stdout;
    t.is(await stateWith({ ...env, NULL_DEVICE_OLD_KERNEL: '1' }), 'enabled');
    t.is(await stateWith(env), 'unneeded');
  }));
