import { setImmediate as turn } from 'node:timers/promises';
import test from 'ava';
import { map, Subject } from 'rxjs';
import { markPeerError, wasReported, WatchedPromise } from '../../dist/runtime/peer-errors.js';
import { handlingPeerErrors } from '../../dist/runtime/streams.js';

const ignore = () => undefined;

/** Gives `use` a peer error, and says how often that broke its connection. ava fails on any that escapes. */
async function breaks(use) {
  let count = 0;
  use(markPeerError(new Error('the peer did it'), () => count++));
  for (let i = 0; i < 3; i++) await turn();
  return count;
}

const rejected = (error) => WatchedPromise.create((_, reject) => reject(error));

const PROMISE_USES = {
  dropped: [1, ignore],
  'chained with no handler': [1, (promise) => promise.then(ignore).finally(ignore)],
  caught: [0, (promise) => promise.then(ignore).catch(ignore)],
  awaited: [0, (promise) => (async () => await promise)().catch(ignore)],
  'returned from an async function': [0, (promise) => (async () => promise)().catch(ignore)],
  'given to Promise.all': [0, (promise) => Promise.all([promise]).catch(ignore)],
};

for (const [name, [expected, use]] of Object.entries(PROMISE_USES)) {
  test(`a rejection that is ${name} breaks its connection ${expected} times`, async (t) => {
    t.is(await breaks((error) => use(rejected(error))), expected);
  });
}

test('an error counts as reported once its promise has been looked at', async (t) => {
  const error = markPeerError(new Error('the peer did it'));
  const promise = rejected(error);
  t.false(wasReported(error));
  await t.throwsAsync(promise, { is: error });
  t.true(wasReported(error));
});

const raise = (error) => {
  throw error;
};

const STREAM_USES = {
  'a handler throws': [1, (stream) => stream.subscribe(raise)],
  'an async handler throws': [1, (stream) => stream.subscribe(async (error) => raise(error))],
  'no error handler takes': [1, (stream) => stream.pipe(map(raise)).subscribe()],
  'an error handler takes': [0, (stream) => stream.pipe(map(raise)).subscribe({ error: ignore })],
};

for (const [name, [expected, use]] of Object.entries(STREAM_USES)) {
  test(`an error that ${name} breaks its connection ${expected} times`, async (t) => {
    const source = new Subject();
    use(source.pipe(handlingPeerErrors));
    t.is(await breaks((error) => source.next(error)), expected);
  });
}
