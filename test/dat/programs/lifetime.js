/**
 * Sets up each situation in turn, and prints its outcome: "ends" if the event loop ran out of
 * work, or "lives" if something kept it alive. Arguments: the link, and the progress mode.
 */
import { setImmediate } from 'node:timers/promises';
import { types } from 'node:util';
import { watchAdapters } from 'udapl';
import { withoutRef } from '../../../dist/runtime/loop-ref.js';
import { failureOf } from '../../helpers.js';
import { connected } from './connected.js';

const ignore = () => undefined;
const subscribed = (object, stream = object.events$) => (stream.subscribe(), object);
const withAgent = (ia) => ia.createNotificationObject({ agent: ignore });

function iterated(point) {
  void (async () => {
    for await (const request of point) request.reject();
  })();
  return point;
}

/** Each returns an object that keeps the process alive until it, or its adapter, is unreferenced. */
const REFERENCED = {
  'a service point': ({ ia }) => ia.listen(),
  'a service point with a subscriber': ({ ia }) => {
    const point = ia.listen();
    return subscribed(point, point.requests$);
  },
  'a service point with a loop': ({ ia }) => iterated(ia.listen()),
  'a service point with a dispatcher': ({ ia, evd }) => ia.listen({ requests: evd }),
  'a service point for lookups': ({ ia }) => ia.listen({ portSpace: 'udp' }),
  'a dispatcher with a subscriber': ({ evd }) => subscribed(evd),
  'the async dispatcher with a subscriber': ({ ia }) => subscribed(ia.asyncDispatcher),
  'a notification object with a subscriber': ({ ia }) => subscribed(ia.createNotificationObject()),
  'a notification object with an agent': ({ ia }) => withAgent(ia),
  'an endpoint with a subscriber': ({ a }) => subscribed(a, a.state$),
};

const ENDS = {
  idle: ignore,
  posted: ({ a, lmr }) => a.postReceive(lmr),
  unsubscribed: ({ evd }) => evd.events$.subscribe().unsubscribe(),
  'timed out': ({ a, lmr }) => a.receive(lmr, { timeout: 1 }).catch(ignore),
  'timed out and logged': ({ a, lmr }) =>
    a.receive(lmr, { timeout: 1 }).catch((error) => [JSON.stringify(error), { ...error }]),
  'flushed and not awaited': ({ a, b, lmr }) => {
    a.receive(lmr);
    b.send(lmr);
    b.send(lmr);
    b.close();
    b.send(lmr);
  },
  'a datagram endpoint with a posted receive': ({ pz, evd, lmr }) =>
    pz.createDatagramEndpoint({ receives: evd }).postReceive(lmr),
  'an agent that was removed': ({ ia }) => (withAgent(ia).agent = undefined),
  'a subscriber that comes after unref': ({ evd }) => subscribed(evd.unref()),
  'a loop that comes after unref': ({ ia }) => iterated(ia.listen().unref()),
  'a service point that comes after unref': ({ ia }) => iterated(ia.unref().listen()),
  'one unref after two refs': ({ ia }) => ia.listen().ref().ref().unref(),
  'ref with nothing to wait for': ({ ia, evd, a }) => [ia.ref(), evd.ref(), a.ref()],
  'ref of a child of an unreferenced adapter': ({ ia }) => ia.unref().listen().unref().ref(),
  'ref after a close': ({ ia }) => {
    const point = iterated(ia.listen()).unref();
    point.close();
    point.ref();
  },
  'subscriptions that withoutRef made': ({ ia, evd, a }) => {
    const streams = [evd.events$, a.state$, ia.asyncEvents$, watchAdapters()];
    for (const stream of streams) withoutRef(stream).subscribe();
  },
};

const LIVES = {
  'a wait, despite unref': ({ ia, evd }) => [ia.unref(), evd.unref().wait()],
  "a notification object's wait, despite unref": ({ ia }) =>
    ia.unref().createNotificationObject().unref().wait(),
  'a receive, despite unref': ({ ia, a, lmr }) => [ia.unref(), a.unref().receive(lmr)],
  "a datagram's receive, despite unref": ({ ia, pz, lmr }) => [
    ia.unref(),
    pz.createDatagramEndpoint().receive(lmr),
  ],
  'closed, despite unref': ({ ia, a }) => [ia.unref(), a.unref().closed],
  'the completion of a timeout': async ({ a, lmr }) => {
    const error = await failureOf(a.receive(lmr, { timeout: 1 }));
    void error.completion.then(ignore);
  },
  'one ref after two unrefs': ({ ia }) => ia.listen().unref().unref().ref(),
  'the sibling of an unreferenced object': ({ ia }) => [ia.listen(), ia.listen().unref().close()],
  "the dispatcher of an unreferenced service point's requests": ({ ia, evd }) =>
    ia.listen({ requests: subscribed(evd) }).unref(),
};

for (const [name, make] of Object.entries(REFERENCED)) {
  LIVES[name] = make;
  LIVES[`${name}, after unref and ref`] = (world) => make(world).unref().ref();
  LIVES[`${name}, after its adapter's unref and ref`] = (world) =>
    make(world).adapter.unref().ref();
  ENDS[`${name}, after unref`] = (world) => make(world).unref();
  ENDS[`${name}, after its adapter's unref`] = (world) => make(world).adapter.unref();
  ENDS[`${name}, after its adapter's close`] = (world) => make(world).adapter.close();
}

/** An unreferenced timer fires only if something else keeps the process alive. */
function outcomeWithin(milliseconds) {
  return new Promise((resolve) => {
    const finish = (outcome) => {
      clearTimeout(timer);
      process.off('beforeExit', ends);
      resolve(outcome);
    };
    const ends = () => finish('ends');
    const timer = setTimeout(finish, milliseconds, 'lives').unref();
    process.on('beforeExit', ends);
  });
}

const [link, progress] = process.argv.slice(2);
let unhandled;
process.on('unhandledRejection', (error) => (unhandled = error.code));

async function observe(situations, milliseconds) {
  const outcomes = {};
  for (const [name, setUp] of Object.entries(situations)) {
    const world = await connected({ links: [link], progress });
    unhandled = undefined;
    const result = setUp(world);
    if (types.isAsyncFunction(setUp)) await result;
    const outcome = await outcomeWithin(milliseconds);
    world.ia.close();
    await setImmediate();
    await setImmediate();
    outcomes[name] = unhandled === undefined ? outcome : `${outcome}, ${unhandled} unhandled`;
  }
  return outcomes;
}

// With these times a slow machine can hide a fault, but cannot report a false one.
const ends = await observe(ENDS, 20_000);
const lives = await observe(LIVES, 10);
console.log(JSON.stringify({ ends, lives }));

// The process itself must end as well, with an adapter open.
iterated((await connected({ links: [link], progress })).ia.unref().listen());
