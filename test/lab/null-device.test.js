import { measureNullDevice } from '../../dist/bench/null-device/index.js';
import { testWith } from './lab.js';

const test = testWith('gcc', 'libibverbs-dev', 'librdmacm-dev');

test('millions of posts and completions on verbs collect no garbage', async (t) => {
  t.is((await measureNullDevice()).collections, 0);
});
