/** Which work requests a chain posts again without writing them anew. */
import test from 'ava';
import { RequestChain } from '../../../dist/provider/verbs/work-chain.js';

const MAX_INLINE = 64;

/** Posts a send twice, and returns whether the second post reused its entry. */
function isRepeated({ length, memory, trustsSerials = true }) {
  const options = { post: () => 0, queue: 0, tag: 0, depth: 4, maxSegments: 1 };
  const chain = new RequestChain(options, MAX_INLINE, trustsSerials);
  const registration = { localKey: 1, memory, inlineSource: new Uint8Array(length) };
  const span = { registration, address: 4096, offset: 0, length, serial: 1.5 };
  const send = { id: 0, operation: 'send', flags: 0, length };
  const request = { ...send, spanCount: 1, spans: [span], firstSpan: span };
  chain.add(request);
  chain.submit();
  return chain.addAgain(request);
}

const allocated = { release: () => undefined };

test('an inline send is repeated only from allocated memory, which is never unmapped', (t) => {
  t.true(isRepeated({ length: 8, memory: allocated }));
  t.false(isRepeated({ length: 8, memory: {} }));
  t.true(isRepeated({ length: MAX_INLINE + 1, memory: {} }));
});

test('nothing is repeated under a provider that may copy spans', (t) => {
  t.false(isRepeated({ length: 8, memory: allocated, trustsSerials: false }));
});
