/** No interleaving of two sides leaves one asleep with work pending and no doorbell. */
import ava from 'ava';
import { explore } from './interleavings.js';
import { fenceSites, Side, threadOf } from './modelled-side.js';

// Elsewhere every shared access is an `Atomics` call, and those are sequentially consistent.
const test = process.arch === 'x64' ? ava.serial : ava.serial.skip;

const LONG_RECORD = 1 << 14;
const RECORDS_PER_RING = 7;

const sender = (side) => ({ first: () => side.postSend(), isDone: () => side.sends === 1 });

function receiver(side) {
  side.postReceive();
  return { isDone: () => side.receives === 1 };
}

function takeRecords(side) {
  while (side.ring.next() !== -1) side.receives++;
}

/** Fills the ring, and is done when it has been told of room for one more record. */
function blockedWriter(side) {
  side.openRing(() => (side.hasRoom = true));
  for (let i = 0; i < RECORDS_PER_RING; i++) side.ring.reserve(1, LONG_RECORD);
  side.ring.commit();
  return { first: () => (side.hasRoom = side.ring.fits(LONG_RECORD)), isDone: () => side.hasRoom };
}

const acknowledgerAt = (hook) => (side) => {
  side.openRing();
  takeRecords(side);
  return { [hook]: () => side.ring.acknowledge(), isDone: () => true };
};

const twoRecords = (commit) => ({
  sides: [
    (side) => {
      const write = () => {
        side.ring.reserve(1, 8);
        side.ring[commit]();
      };
      side.openRing();
      return { first: write, onceArmed: write, isDone: () => true };
    },
    (side) => {
      side.openRing(() => {
        takeRecords(side);
        side.ring.acknowledge();
      });
      return { isDone: () => side.receives === 2 };
    },
  ],
  needs: ['ringIfAsleep', 'tryArm'],
});

const exchange = (betweenTurns) => ({
  sides: [
    (side) => {
      side.postReceive();
      side.postSend();
      const isDone = () => side.sends === 1 && side.receives === 1;
      return { react: () => betweenTurns(side), isDone };
    },
    (side) => {
      const react = () => {
        if (side.receives === 1 && side.posts === 1) side.postSend();
      };
      return { ...receiver(side), react, isDone: () => side.sends === 1 };
    },
  ],
  needs: ['ringIfAsleep', 'tryArm'],
});

/** Takes every record in place, which leaves the last acknowledgement to a poll. */
function skipper(side) {
  side.openRing();
  const first = () => {
    for (let i = 0; i < RECORDS_PER_RING; i++) {
      side.ring.awaitRecord(1, LONG_RECORD);
      side.ring.skip();
    }
  };
  return { first, isDone: () => !side.ring.isAckOwed };
}

/** Each has its two sides, and the functions without whose fence it loses a wake-up. */
const scenarios = {
  'a send to a peer that is arming': {
    sides: [(side) => ({ ...sender(side), isDone: () => true }), receiver],
    needs: ['ringIfAsleep', 'tryArm'],
  },
  "a promise call's send to a peer that is arming": {
    sides: [(side) => ({ first: () => side.send(), isDone: () => side.sends === 1 }), receiver],
    needs: ['ringIfAsleep', 'tryArm'],
  },
  'two corked sends to a peer that is arming': {
    sides: [
      (side) => ({ first: () => side.postSend(2), isDone: () => true }),
      (side) => {
        side.postReceive();
        return { ...receiver(side), isDone: () => side.receives === 2 };
      },
    ],
    needs: ['ringIfAsleep', 'tryArm'],
  },
  'an acknowledgement to a sender that is arming': {
    sides: [
      (side) => {
        side.postSend();
        return { isDone: () => side.sends === 1 };
      },
      receiver,
    ],
    needs: ['ringIfAsleep', 'tryArm'],
  },
  'a send whose receive is posted late': {
    sides: [
      sender,
      (side) => ({ onceArmed: () => side.postReceive(), isDone: () => side.receives === 1 }),
    ],
    needs: ['ringIfAsleep', 'tryArm'],
  },
  'a send and its reply': exchange(() => undefined),
  'a send and its awaited reply': exchange((side) => side.takeReply()),
  'two records to a peer that is arming': twoRecords('commit'),
  'two records that are committed lazily': twoRecords('commitLazily'),
  'room that a polling reader frees': {
    sides: [blockedWriter, acknowledgerAt('first')],
    needs: ['wakeBlockedPeer', 'tryArm'],
  },
  'room that a reader frees in place': {
    sides: [blockedWriter, skipper],
    needs: ['tryArm'],
  },
  'room that an armed reader frees': {
    sides: [blockedWriter, acknowledgerAt('onceArmed')],
    needs: ['wakeBlockedPeer', 'tryArm'],
  },
};

const run = (sides, withoutFencesOf) =>
  explore(sides.map((script, number) => threadOf(number, script, withoutFencesOf)));

for (const [name, { sides, needs }] of Object.entries(scenarios)) {
  test(`${name} loses no wake-up`, (t) => {
    const { lostWakeUp, ends, states } = run(sides);
    t.is(lostWakeUp?.join('\n'), undefined);
    t.true(ends > 1);
    t.log(`${states} states`);
  });

  for (const site of needs) {
    test(`${name} loses a wake-up without the fence in ${site}`, (t) => {
      t.truthy(run(sides, site).lostWakeUp);
    });
  }
}

test('the awaited reply was taken as one', (t) => {
  t.true(Side.repliesTaken > 0);
});

test('each fence on these paths is shown to be needed', (t) => {
  t.true(fenceSites.size > 0, 'this checks the fences that the tests above have met');
  const needed = new Set(Object.values(scenarios).flatMap(({ needs }) => needs));
  t.deepEqual([...fenceSites].sort(), [...needed].sort());
});
