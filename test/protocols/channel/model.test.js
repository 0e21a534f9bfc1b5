/**
 * Random calls with hostile arguments on both ends of a channel. Every call settles, one that is
 * refused sends nothing, and what arrives is what was accepted, whole and in order.
 */
import assert from 'node:assert/strict';
import { setImmediate } from 'node:timers/promises';
import test from 'ava';
import fc from 'fast-check';
import { DatError } from 'udapl';
import { fuzzSettings } from '../../fuzz-settings.js';
import { pattern, until } from '../../helpers.js';
import {
  detach,
  detached,
  giveToByteStream,
  shrinkable,
  shrunk,
  withGetter,
} from '../../hostile.js';
import { quickOrFull } from '../../matrix.js';
import { assertBytes, Rig, SMALL } from './suite/rig.js';

const LENGTHS = [4, 100, 5000, SMALL, SMALL + 1, 300_000, 1_500_000];
const LIMIT = 1_000_000;

function contentOf(id, length) {
  const bytes = pattern(length, id);
  new DataView(bytes.buffer).setUint32(0, id);
  return bytes;
}

class Side {
  /** In the order in which they were taken on. Each has an `id`, a `length` and an `outcome`. */
  sends = [];
  receives = [];
  arrived = [];
  lastId = 0;

  constructor(channel, world) {
    this.channel = channel;
    this.world = world;
  }

  /** Follows a call to its real outcome. */
  follow(call, promise, onValue) {
    promise.then(
      (value) => {
        call.outcome = 'success';
        onValue?.(value);
      },
      (error) => {
        assert(error instanceof DatError, error);
        if (error.completion) this.follow(call, error.completion, onValue);
        else call.outcome = error.code;
      },
    );
  }

  /** `hostile` may change the payload or the options, and return what to do after the call. */
  send(length, { tries = false, hostile } = {}) {
    const call = { id: ++this.lastId, length };
    const bytes = shrinkable(Uint8Array, length);
    bytes.set(contentOf(call.id, length));
    const args = { bytes, payload: [bytes.subarray(0, 2), bytes.subarray(2)], options: {} };
    const after = hostile?.(args);
    if (!tries) this.follow(call, this.channel.send(args.payload, args.options));
    else {
      try {
        call.outcome = this.channel.trySend(args.payload) ? 'success' : 'declined';
      } catch (error) {
        assert(error instanceof DatError, error);
        call.outcome = error.code;
      }
    }
    this.sends.push(call);
    after?.();
  }

  receive(options, onData) {
    const call = {};
    this.follow(call, this.channel.receive(options), ({ data }) => {
      this.arrived.push({ call, data: Uint8Array.from(data) });
      onData?.(data);
    });
    this.receives.push(call);
  }

  /** Checks what came from `peer`. With `isWhole`, nothing that was accepted may be missing. */
  verify(peer, isWhole) {
    const order = ({ call }) => this.receives.indexOf(call);
    const arrived = this.arrived.toSorted((a, b) => order(a) - order(b));
    const accepted = peer.sends.filter(({ outcome }) => outcome === 'success');
    // A send that a break cut short may have arrived all the same, but a refused one never.
    const mayArrive = peer.sends.filter(({ outcome }) => /success|CONNECTION|ABORT/.test(outcome));
    let next = 0;
    for (const { data } of arrived) {
      const id = new DataView(data.buffer).getUint32(0);
      for (; mayArrive[next]?.id !== id; next++)
        assert.notEqual(mayArrive[next].outcome, 'success');
      assertBytes(data, contentOf(id, mayArrive[next++].length));
    }
    if (isWhole) assert.equal(arrived.length, accepted.length);
  }
}

const HOSTILE_SENDS = {
  detached: (args) => void args.payload.push(detached(DataView, 8)),
  shrunk: (args) => void args.payload.unshift(shrunk(Uint8Array, 8)),
  'detached while waiting': (args, side) => () => side.world.mayBreak(() => detach(args.bytes)),
  'shrunk while waiting': (args, side) => () =>
    side.world.mayBreak(() => args.bytes.buffer.resize(1)),
  'shrunk by a getter': (args) =>
    void withGetter(args.payload, 1, () => args.bytes.buffer.resize(1)),
  'an option that sends': (args, side) =>
    void withGetter(args.options, 'timeout', () => side.send(4)),
  'a list that sends': (args, side) => void withGetter(args.payload, 1, () => side.send(100)),
  'a timeout': (args) => void (args.options.timeout = 0),
};

const steps = {
  send: (side, { length }) => side.send(length),
  trySend: (side, { length }) => side.send(length, { tries: true }),
  hostileSend(side, { length, trick, flag }) {
    side.send(length, { tries: flag, hostile: (args) => HOSTILE_SENDS[trick](args, side) });
  },
  receive: (side, { flag }) => side.receive({}, flag ? giveToByteStream : undefined),
  receiveInto: (side, { length }) => side.receive({ into: new Uint8Array(length) }),
  receiveIntoNothing: (side) => side.receive({ into: detached(DataView, 8) }),
  receiveAndLose(side) {
    const into = new Uint8Array(LIMIT);
    // Memory that goes once it has been filled is the user's own loss.
    const placer = () => (side.world.mayBreak(() => detach(into)), into);
    side.receive({ into: placer });
  },
  receiveWithGetter: (side) => side.receive(withGetter({}, 'timeout', () => side.receive({}))),
  pause: () => setImmediate(),
};

/** Each ends the channel from inside a call. */
const ENDS = {
  none: undefined,
  abort: (side) => side.channel.abort(),
  close: (side) => void side.channel.close(),
  'the adapter closes': (side) => side.world.adapter.close(),
};

async function play(link, { sequence, window, end }, seen) {
  await Rig.run(link, async (rig) => {
    const world = { isWhole: true, adapter: rig.adapter };
    world.mayBreak = (action) => ((world.isWhole = false), action());
    const channels = await rig.pair({ window, maxMessageSize: LIMIT });
    const sides = channels.map((channel) => new Side(channel, world));
    for (const { name, side, settles, ...choices } of sequence) {
      await steps[name](sides[side], choices);
      if (settles) await until(() => sides[side].sends.at(-1).outcome);
    }
    if (ENDS[end] !== undefined) {
      const ending = () => world.mayBreak(() => ENDS[end](sides[0]));
      sides[0].send(5000, { hostile: (args) => void withGetter(args.options, 'signal', ending) });
    }
    for (const side of sides) void side.channel.end();
    const pending = () =>
      sides.flatMap((side) => [...side.sends, ...side.receives]).filter((call) => !call.outcome);
    const hasEnded = (side) => /CONNECTION|ABORT/.test(side.receives.at(-1)?.outcome);
    while (pending().length > 0 || !sides.every(hasEnded)) {
      for (const side of sides)
        if (side.receives.every((call) => call.outcome) && !hasEnded(side)) side.receive({});
      await setImmediate();
    }
    if (world.isWhole)
      assert.deepEqual(
        channels.map(({ error }) => error),
        [undefined, undefined],
      );
    sides.forEach((side, index) =>
      side.verify(sides[1 - index], end === 'none' && channels.every(({ isOpen }) => isOpen)),
    );
    for (const { outcome } of sides.flatMap(({ sends }) => sends)) seen.add(outcome);
  });
}

const program = fc.record({
  window: fc.constantFrom(1, 20_000, 8 << 20),
  end: fc.constantFrom('none', 'none', ...Object.keys(ENDS)),
  sequence: fc.array(
    fc.record({
      name: fc.constantFrom(...Object.keys(steps), 'send', 'hostileSend', 'receive', 'pause'),
      side: fc.nat(1),
      length: fc.constantFrom(...LENGTHS),
      trick: fc.constantFrom(...Object.keys(HOSTILE_SENDS)),
      flag: fc.boolean(),
    }),
    { minLength: 5, maxLength: 50, size: 'max' },
  ),
});

/** Sends wait for a peer that never receives, so they time out or break with no race to win. */
const BLOCKED_SENDER = {
  window: 1,
  end: 'abort',
  sequence: [
    ...Array(50).fill({ name: 'send', side: 1, length: SMALL }),
    { name: 'hostileSend', side: 1, length: SMALL, trick: 'a timeout', settles: true },
  ],
};

for (const link of ['shm', 'tcp']) {
  test.serial(`${link}: random calls with hostile arguments keep the rules`, async (t) => {
    const seen = new Set();
    await play(link, BLOCKED_SENDER, seen);
    await fc.assert(
      fc.asyncProperty(program, (each) => play(link, each, seen)),
      { ...fuzzSettings(quickOrFull(6, 100)), includeErrorInReport: true },
    );
    const expected = [
      'success',
      'declined',
      'DAT_INVALID_PARAMETER',
      'DAT_LENGTH_ERROR',
      'DAT_TIMEOUT_EXPIRED',
      'DAT_CONNECTION_EVENT_BROKEN',
    ];
    t.deepEqual(
      expected.filter((outcome) => !seen.has(outcome)),
      [],
    );
  });
}
