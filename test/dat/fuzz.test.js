/**
 * Drives random sequences of calls against two endpoints, beside a model of what each operation
 * owes its caller, and ping-pongs with random pauses. FUZZ_RUNS and FUZZ_SEED make them longer, or
 * different.
 */
import assert from 'node:assert/strict';
import { setImmediate } from 'node:timers/promises';
import test from 'ava';
import fc from 'fast-check';
import { take } from 'rxjs';
import { DatError, openAdapter } from 'udapl';
import { fuzzSettings } from '../fuzz-settings.js';
import { connect } from '../helpers.js';
import { fullMatrix, quickOrFull } from '../matrix.js';
import { runProgram } from './helpers.js';

const DEPTH = 4;
const SIZE = 256;
const ACCESS = ['remote-read', 'remote-write'];

const unhandled = [];
process.on('unhandledRejection', (error) => unhandled.push(error));

function refusal(call) {
  try {
    call();
    return undefined;
  } catch (error) {
    assert(error instanceof DatError, error);
    return error.code;
  }
}

class Side {
  constructor(ia) {
    this.pz = ia.createProtectionZone();
    this.evd = ia.createEventDispatcher({ streams: ['dto', 'rmr-bind'], capacity: 1 });
    this.rmr = this.pz.createRemoteRegion();
    this.regions = [this.allocate(), this.allocate()];
    this.target = this.allocate();
    // Nothing ever hands out this one's key, so no byte of it may change.
    this.guard = this.allocate();
    this.guard.bytes.fill(0xa5);
    this.remote = this.target.remote();
    this.operations = [];
    this.subscription = undefined;
    this.createEndpoint();
  }

  allocate() {
    return this.pz.allocate(SIZE, { access: ACCESS });
  }

  createEndpoint() {
    const dispatchers = { requests: this.evd, receives: this.evd };
    this.ep = this.pz.createEndpoint({ ...dispatchers, maxRequests: DEPTH, maxReceives: DEPTH });
  }

  begin(kind, region, form) {
    const queue = kind === 'receive' ? 'receives' : 'requests';
    return { ep: this.ep, queue, kind, region, form, outcomes: [], order: this.operations.length };
  }

  /** Rule 2: one outcome for each operation, in the order of posting within its queue. */
  settle(operation, status) {
    operation.outcomes.push(status);
    assert.equal(operation.outcomes.length, 1);
    const earlier = this.operations
      .slice(0, operation.order)
      .filter(({ ep, queue }) => ep === operation.ep && queue === operation.queue);
    if (operation.form === 'post') {
      assert(earlier.every(({ form, outcomes }) => form !== 'post' || outcomes.length === 1));
    }
  }

  onEvent = ({ cookie, status, operation, endpoint }) => {
    assert.deepEqual([operation, endpoint === cookie.ep], [cookie.kind, true]);
    assert(cookie.form === 'post' || (cookie.form === 'suppress' && status !== 'success'));
    this.settle(cookie, status);
  };

  get subscribed() {
    return this.subscription?.closed === false;
  }
}

function start(side, peer, kind, segment, options, promised) {
  const { ep, rmr } = side;
  if (kind === 'bind') {
    const bindOptions = { ...options, access: ACCESS };
    if (!promised) return void (side.remote = rmr.postBind(ep, segment, bindOptions));
    return rmr.bind(ep, segment, bindOptions);
  }
  const name = promised ? kind : `post${kind[0].toUpperCase()}${kind.slice(1)}`;
  const remote = kind === 'write' || kind === 'read' ? [peer.remote] : [];
  return ep[name](segment, ...remote, options);
}

const steps = {
  post(side, peer, { kind, slot, flag }) {
    const form = flag && kind !== 'receive' ? 'suppress' : 'post';
    const operation = side.begin(kind, side.regions[slot], form);
    const room = side.ep[`${operation.queue}Available`];
    const options = { cookie: operation, suppress: form === 'suppress' };
    const code = refusal(() => start(side, peer, kind, operation.region, options, false));
    if (code === undefined) side.operations.push(operation);
    assert(room > 0 || code !== undefined);
    assert(room === 0 || code !== 'DAT_INSUFFICIENT_RESOURCES');
  },

  /** Rule 7: an abort cancels what is not posted, and otherwise leads to the real outcome. */
  promise(side, peer, { kind, slot, flag }) {
    const operation = side.begin(kind, side.regions[slot], 'promise');
    const waits = side.ep[`${operation.queue}Available`] === 0;
    const controller = new AbortController();
    const promise = start(side, peer, kind, operation.region, { signal: controller.signal }, true);
    side.operations.push(operation);
    const follow = (outcome) =>
      outcome.then(
        () => side.settle(operation, 'success'),
        (error) => {
          assert(error instanceof DatError, error);
          if (error.code === 'DAT_ABORT') assert.equal('completion' in error, !waits);
          if (error.completion) return follow(error.completion);
          return side.settle(operation, error.status ?? 'cancelled');
        },
      );
    void follow(promise);
    if (flag) controller.abort();
  },

  /** Rule 7: a promise that nobody looks at cannot end the process when it is flushed. */
  forget(side) {
    if (side.ep.state === 'connected') void side.ep.receive(side.target);
  },

  /** Rule 3: pulling throws exactly while a stream is subscribed. */
  pull(side, peer, { flag }) {
    const dequeue = () => [side.evd.dequeue()].filter(Boolean).forEach(side.onEvent);
    const code = refusal(flag ? dequeue : () => side.evd.drain(side.onEvent));
    assert.equal(code, side.subscribed ? 'DAT_INVALID_STATE' : undefined);
  },

  subscribe(side, peer, { amount }) {
    if (side.subscribed) return side.subscription.unsubscribe();
    const queued = side.evd.length;
    side.subscription = side.evd.events$.pipe(take(amount)).subscribe(side.onEvent);
    assert.equal(side.evd.length, queued);
  },

  resize(side, peer, { amount }) {
    const { capacity, length } = side.evd;
    const fits = amount >= length && amount >= (side.ep.isOpen ? 2 * DEPTH : 0);
    assert.equal(
      refusal(() => side.evd.resize(amount)),
      fits ? undefined : 'DAT_INVALID_STATE',
    );
    assert.deepEqual([side.evd.capacity, side.evd.length], [fits ? amount : capacity, length]);
  },

  /** Rule 1: a region closes only when no operation can still touch it. */
  closeRegion(side, peer, { slot }) {
    const region = side.regions[slot];
    const code = refusal(() => region.close());
    const unsettled = () => side.operations.filter((o) => o.region === region && !o.outcomes[0]);
    if (code !== undefined) {
      assert.equal(code, 'DAT_INVALID_STATE');
      assert(
        unsettled().length > 0 || side.rmr.binding?.segment.bytes.buffer === region.bytes.buffer,
      );
      return;
    }
    // An operation that has ended has its event queued, so any beyond those is still in flight.
    assert(unsettled().filter(({ form }) => form === 'post').length <= side.evd.length);
    assert.notEqual(
      refusal(() => side.ep.postReceive(region)),
      undefined,
    );
    side.regions[slot] = side.allocate();
  },

  cork: (side, peer, { flag }) => (flag ? side.ep.cork() : side.ep.uncork()),

  disconnect(side, peer, { flag }) {
    if (side.ep.state === 'connected') void side.ep.disconnect({ abrupt: flag });
  },

  closeEndpoint: (side) => side.ep.close(),

  async reconnect(side, peer, { flag }) {
    if (side.ep.state === 'connected' && peer.ep.state === 'connected') return;
    for (const each of [side, peer]) {
      if (flag && each.ep.isOpen) {
        await each.ep.disconnect({ abrupt: true });
        each.ep.reset();
      } else {
        each.ep.close();
        each.createEndpoint();
      }
    }
    await connect(side.ep, peer.ep);
  },

  pause: () => setImmediate(),
};

const common = [
  'post',
  'post',
  'post',
  'promise',
  'promise',
  'pull',
  'pause',
  'pause',
  'reconnect',
];
const step = fc.record({
  name: fc.constantFrom(...Object.keys(steps), ...common, ...common),
  side: fc.nat(1),
  kind: fc.constantFrom('send', 'send', 'receive', 'receive', 'write', 'read', 'bind'),
  slot: fc.nat(1),
  flag: fc.boolean(),
  amount: fc.integer({ min: 1, max: 24 }),
});

async function play(sequence, seen) {
  const ia = openAdapter('soft');
  const sides = [new Side(ia), new Side(ia)];
  try {
    await connect(sides[0].ep, sides[1].ep);
    for (const { name, side, ...choices } of sequence) {
      await steps[name](sides[side], sides[1 - side], choices);
    }
    for (const { guard } of sides) assert(guard.bytes.every((byte) => byte === 0xa5));
  } finally {
    ia.close();
  }
  for (const side of sides) {
    side.subscription?.unsubscribe();
    await side.evd.events$.forEach(side.onEvent);
  }
  await setImmediate();
  await setImmediate();
  for (const { form, outcomes } of sides.flatMap(({ operations }) => operations)) {
    assert(outcomes.length === 1 || form === 'suppress');
    seen.add(`${form} ${outcomes[0] ?? 'silent'}`);
  }
  assert.deepEqual(unhandled, []);
  assert(Object.values(ia.resources()).every((count) => count === 0));
}

test('random sequences of calls keep the rules', async (t) => {
  const seen = new Set();
  const sequences = fc.array(step, { minLength: 20, maxLength: 120, size: 'max' });
  await fc.assert(
    fc.asyncProperty(sequences, (sequence) => play(sequence, seen)),
    { ...fuzzSettings(quickOrFull(30, 200)), includeErrorInReport: true },
  );
  const expected = ['post success', 'post flushed', 'post remote-access', 'suppress silent'];
  expected.push('suppress flushed', 'promise success', 'promise flushed', 'promise cancelled');
  t.deepEqual(
    expected.filter((outcome) => !seen.has(outcome)),
    [],
  );
});

// A lost wake-up shows as a hang. The quick run leaves this to the conformance suite's ping-pong.
const PING_PONG_LINKS = fullMatrix || process.env.FUZZ_RUNS ? ['shm', 'tcp'] : [];

for (const link of PING_PONG_LINKS) {
  for (const progress of ['adaptive', 'interrupt']) {
    test(`${link}, ${progress}: ping-pongs with random pauses never stall`, async (t) => {
      const { numRuns, seed } = fuzzSettings(200);
      const rounds = `${10 * numRuns}`;
      const timeout = Math.max(90_000, 50 * numRuns);
      const result = await runProgram('ping-pong', [link, progress, rounds, `${seed}`], {
        timeout,
      });
      t.deepEqual(result, { status: 0, stdout: rounds, stderr: '' });
    });
  }
}
