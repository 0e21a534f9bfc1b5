/**
 * Drives random calls with hostile arguments from one socket to three, beside a model of what each
 * call owes its caller. FUZZ_RUNS and FUZZ_SEED make it longer, or different.
 */
import assert from 'node:assert/strict';
import { setImmediate as turn } from 'node:timers/promises';
import ava from 'ava';
import fc from 'fast-check';
import { DatError } from 'udapl';
import { info } from 'udapl/rds';
import { fuzzSettings } from '../../fuzz-settings.js';
import { range, until } from '../../helpers.js';
import { quickOrFull } from '../../matrix.js';
import {
  adapterOf,
  beside,
  bound,
  cutLinks,
  detach,
  freshAddress,
  KIB,
  LINKS,
  pattern,
} from './helpers.js';

const test = ava.serial;
const RECEIVERS = 3;

const VIEWS = {
  bytes: (buffer) => new Uint8Array(buffer, 0, buffer.byteLength),
  tracking: (buffer) => new Uint8Array(buffer),
  dataView: (buffer) => new DataView(buffer, 0, buffer.byteLength),
};

/** The arguments of one call, and what became of it. */
class Call {
  /** `'accepted'` or `'refused'`, once it has settled. */
  outcome = undefined;
  /** Accepted or not, nobody can tell whether it arrives: it was cancelled, or its link dropped. */
  isInDoubt = false;

  constructor({ kind, to, size, view }, id) {
    Object.assign(this, { kind, to, id, expected: pattern(size, id) });
    if (size >= 4) this.expected.writeUInt32BE(id);
    this.buffer = new ArrayBuffer(size, { maxByteLength: size });
    new Uint8Array(this.buffer).set(this.expected);
    this.data = VIEWS[view](this.buffer);
    this.view = view;
  }

  /** Takes its memory away. Before the call, a view that tracks a shrunk buffer is just empty. */
  spoil(how, isBeforeCall) {
    if (this.isDetached) return;
    if (how === 'shrink') {
      this.buffer.resize(0);
      if (isBeforeCall && this.view === 'tracking') this.expected = Buffer.alloc(0);
      else this.mustFail ||= isBeforeCall && this.expected.length > 0;
    } else {
      detach({ buffer: this.buffer });
      this.isDetached = true;
      this.mustFail ||= isBeforeCall;
    }
  }
}

class World {
  calls = [];
  /** Receives and flushes that have not settled. */
  waits = 0;
  errors = [];
  nextId = 0;
  arrived = range(RECEIVERS).map(() => []);
  subscriptions = [];
  counter = new BigUint64Array(1);
  closers = [];

  async open(link, maxBufferedAmount) {
    const t = { teardown: (close) => this.closers.push(close) };
    const small = { link, receiveBufferSize: 4 * KIB };
    // An address of its own, so that closing its adapter leaves the receivers' adapter open.
    this.sender = await bound(t, {
      address: freshAddress(),
      link,
      sendBufferSize: KIB,
      maxBufferedAmount,
    });
    const first = await bound(t, small);
    this.receivers = [first, await beside(t, first, small), await bound(t, small)];
    this.cookies = this.receivers.map(
      (socket) => socket.register(this.counter, { access: ['remote-atomic'] }).cookie,
    );
    this.adapter = adapterOf(this.sender);
  }

  /** A copy of `object` in which reading `name` carries out `step`, the first time. */
  trapped(object, name, step, call) {
    let isSprung = false;
    const get = () => {
      if (!isSprung) {
        isSprung = true;
        if (step.type === 'spoil') call?.spoil(step.how, true);
        else this.perform(step);
      }
      return object[name];
    };
    return Object.defineProperty({ ...object }, name, { get, enumerable: true });
  }

  call(step) {
    const { kind, spoilt, trap, limit } = step;
    const call = new Call(step, this.nextId++);
    call.controller = new AbortController();
    if (spoilt !== null) call.spoil(spoilt, true);
    let to = this.receivers[step.to].address();
    let options = { cookie: BigInt(call.id) };
    if (kind !== 'trySend') Object.assign(options, { signal: call.controller.signal }, limit);
    if (kind === 'fetchAdd') {
      Object.assign(options, { cookie: this.cookies[step.to], message: call.data });
    }
    if (trap?.where === 'destination') to = this.trapped(to, 'port', trap.step, call);
    if (trap?.where === 'options') options = this.trapped(options, 'cookie', trap.step, call);

    const accept = () => (call.outcome = 'accepted');
    const refuse = (error) => {
      this.errors.push(error);
      call.outcome = 'refused';
      call.mayHaveLeft = error.status !== undefined || error.completion !== undefined;
    };
    if (kind === 'send') this.sender.send(call.data, to, options).then(accept, refuse);
    else if (kind === 'fetchAdd') this.sender.fetchAdd(1, to, options).then(accept, refuse);
    else {
      try {
        call.outcome = this.sender.trySend(call.data, to, options) ? 'accepted' : 'refused';
      } catch (error) {
        refuse(error);
      }
    }
    // A call from a getter has taken its place in the order by now.
    this.calls.push(call);
  }

  wait({ kind, trap }) {
    const plain = { timeout: kind === 'receive' ? 1 : undefined };
    const options = trap === null ? plain : this.trapped(plain, 'timeout', trap.step);
    this.waits++;
    this.sender[kind](options)
      .catch((error) => this.errors.push(error))
      .finally(() => this.waits--);
  }

  doubt(matches) {
    for (const call of this.calls) if (matches(call)) call.isInDoubt = true;
  }

  read(to) {
    const { messages$ } = this.receivers[to];
    this.subscriptions[to] ??= messages$.subscribe((message) => this.arrived[to].push(message));
  }

  perform(step) {
    const { sender, calls } = this;
    const earlier = calls.at(-1 - (step.back % calls.length));
    if (step.type === 'call') this.call(step);
    else if (step.type === 'wait') this.wait(step);
    else if (step.type === 'spoil') earlier?.spoil(step.how, false);
    else if (step.type === 'abort') earlier?.controller.abort();
    else if (step.type === 'read') this.read(step.to);
    else if (step.type === 'pause') {
      this.subscriptions[step.to]?.unsubscribe();
      this.subscriptions[step.to] = undefined;
    } else if (step.type === 'cut') cutLinks();
    else if (step.type === 'cancel' && sender.isOpen) {
      sender.cancel(this.receivers[step.to].address());
      this.doubt(({ to }) => to === step.to);
    } else if (step.type === 'close') {
      sender.close();
      this.doubt(() => true);
    } else if (step.type === 'closeAdapter') this.adapter.close();
  }

  async finish() {
    for (const to of range(RECEIVERS)) this.read(to);
    if (this.sender.isOpen) this.wait({ kind: 'flush', trap: null });
    await until(() => this.waits === 0 && this.calls.every(({ outcome }) => outcome !== undefined));
    await turn();
    for (const error of this.errors) assert(error instanceof DatError, error);
    for (const { mustFail, outcome } of this.calls) assert(!mustFail || outcome === 'refused');
    for (const to of range(RECEIVERS)) this.checkArrivals(to);

    const adds = this.calls.filter(({ kind }) => kind === 'fetchAdd');
    assert(this.counter[0] >= adds.filter(({ outcome }) => outcome === 'accepted').length);
    assert(this.counter[0] <= adds.filter(mayArrive).length);
    if (!this.sender.isOpen) return;
    for (const { unsent, unacknowledged } of info().connections)
      assert.equal(unsent + unacknowledged, 0);
    for (const { sendBuffered } of info().sockets) assert.equal(sendBuffered, 0);
  }

  /** What arrived is what was accepted, in the order of the calls. */
  checkArrivals(to) {
    let positions = new Set([0]);
    const arrived = this.arrived[to];
    for (const call of this.calls.filter((each) => each.to === to && mayArrive(each))) {
      const cookie = call.kind === 'fetchAdd' ? undefined : BigInt(call.id);
      const matches = (at) =>
        arrived[at]?.data.equals(call.expected) && arrived[at].cookie === cookie;
      const isOptional = call.isInDoubt || call.kind === 'fetchAdd';
      const advanced = [...positions].filter(matches).map((at) => at + 1);
      positions = new Set([...advanced, ...(isOptional ? positions : [])]);
      assert(positions.size > 0, `call ${call.id} was accepted, but did not arrive in its place`);
    }
    assert(positions.has(arrived.length), 'something arrived that was not accepted');
  }
}

function mayArrive({ kind, outcome, mayHaveLeft, isInDoubt, mustFail }) {
  if (outcome === 'accepted') return true;
  return kind === 'fetchAdd' && !mustFail && (mayHaveLeft || isInDoubt);
}

const to = fc.nat(RECEIVERS - 1);
const back = fc.nat(5);
const how = fc.constantFrom('detach', 'shrink');
const stepOf = (type, fields = {}) => fc.record({ type: fc.constant(type), ...fields });
const seldom = (arbitrary, weight) => fc.oneof({ arbitrary: fc.constant(null), weight }, arbitrary);
const callWith = (trap) =>
  stepOf('call', {
    kind: fc.constantFrom('send', 'send', 'send', 'trySend', 'fetchAdd'),
    to,
    size: fc.constantFrom(0, 8, 600, 4096, 9000),
    view: fc.constantFrom(...Object.keys(VIEWS)),
    spoilt: seldom(how, 9),
    limit: seldom(fc.constant({ timeout: 0 }), 7),
    trap,
  });

const spoil = stepOf('spoil', { back, how });
const cancel = stepOf('cancel', { to });
const ending = fc.oneof(stepOf('close'), stepOf('closeAdapter'));
const weighted = (...pairs) =>
  fc.oneof(...pairs.map(([weight, arbitrary]) => ({ weight, arbitrary })));
const trap = seldom(
  fc.record({
    where: fc.constantFrom('destination', 'options'),
    step: weighted([6, callWith(fc.constant(null))], [4, spoil], [1, cancel], [1, ending]),
  }),
  3,
);
const step = weighted(
  [40, callWith(trap)],
  [4, stepOf('wait', { kind: fc.constantFrom('flush', 'receive'), trap })],
  [6, spoil],
  [3, stepOf('abort', { back })],
  [3, stepOf('read', { to })],
  [3, stepOf('pause', { to })],
  [12, stepOf('turn')],
  [2, stepOf('cut')],
  [1, cancel],
  [1, ending],
);

for (const link of LINKS) {
  test(`${link}: every call does all or nothing and settles, and what was accepted arrives`, async (t) => {
    const codes = new Set();
    const steps = fc.array(step, { maxLength: 60, size: 'max' });
    const bounds = fc.constantFrom(Infinity, 0, 8 * KIB);
    const property = fc.asyncProperty(steps, bounds, async (sequence, maxBufferedAmount) => {
      const world = new World();
      try {
        await world.open(link, maxBufferedAmount);
        for (const each of sequence) {
          if (each.type === 'turn') await turn();
          else world.perform(each);
        }
        await world.finish();
        for (const { code } of world.errors) codes.add(code);
      } finally {
        for (const close of world.closers) close();
      }
    });
    const settings = fuzzSettings(quickOrFull(8, 60));
    await fc.assert(property, { ...settings, endOnFailure: true, includeErrorInReport: true });
    const refusals = [
      'ABORT',
      'INSUFFICIENT_RESOURCES',
      'INVALID_HANDLE',
      'INVALID_PARAMETER',
      'INVALID_STATE',
    ];
    const unreached = refusals.filter((name) => !codes.has(`DAT_${name}`));
    t.deepEqual(settings.numRuns < 60 ? [] : unreached, []);
  });
}
