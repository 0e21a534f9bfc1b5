/** The policy runs on a simulated clock, so these tests count spins and sleeps, and time nothing. */
import test from 'ava';
import { SpinPolicy } from '../../dist/runtime/spin-policy.js';

/** What a thread's steps take, in milliseconds. */
const SHM = { work: 0.0003, poll: 0.0005, doorbell: 0.004, wakeUp: 0.025 };
const TCP = { work: 0.005, poll: 0.005, doorbell: 0, wakeUp: 0.03 };
/** A virtual machine, where each of a round's system calls takes a microsecond. */
const VIRTUAL_TCP = { work: 0.012, poll: 0.018, doorbell: 0, wakeUp: 0.03 };
const slower = (costs, factor) =>
  Object.fromEntries(Object.entries(costs).map(([step, time]) => [step, time * factor]));

/** Calls its policy as the engine does. */
class Thread {
  policy = new SpinPolicy();
  now = 0;
  sleeps = 0;
  spinTime = 0;

  constructor(costs) {
    this.costs = costs;
  }

  /** Waits for a message that arrives at `time`, and handles it. Returns whether it slept. */
  receiveAt(time) {
    const { policy, costs } = this;
    const start = this.now;
    let sleeps = false;
    policy.startGap(start);
    if (!policy.isSpinning) sleeps = !policy.keepsSpinning(start);
    while (!sleeps && this.now + costs.poll < time) {
      sleeps = !policy.keepsSpinning((this.now += costs.poll));
    }
    this.spinTime += this.now - start;
    this.now = Math.max(this.now, time);
    if (sleeps) {
      this.sleeps++;
      policy.startGap((this.now += costs.wakeUp));
    }
    this.now += costs.work;
    return sleeps;
  }

  receiveSteadily(count, period) {
    const start = this.now;
    for (let i = 1; i <= count; i++) this.receiveAt(start + i * period);
    return this.resetCounts();
  }

  resetCounts() {
    const { sleeps, spinTime } = this;
    this.sleeps = this.spinTime = 0;
    return { sleeps, spinTime };
  }
}

/** Returns how often the two threads slept. */
function pingPong(a, b, roundTrips) {
  a.now = b.now = Math.max(a.now, b.now);
  for (let i = 0; i < roundTrips; i++) {
    if (b.receiveAt(a.now)) a.now += a.costs.doorbell;
    if (a.receiveAt(b.now)) b.now += b.costs.doorbell;
  }
  return a.resetCounts().sleeps + b.resetCounts().sleeps;
}

for (const [link, costs] of Object.entries({ SHM, TCP, VIRTUAL_TCP })) {
  for (const period of [0.1, 1]) {
    test(`${link}: a message every ${period} ms is worth almost no spinning`, (t) => {
      const thread = new Thread(costs);
      thread.receiveSteadily(200, period);
      const { sleeps, spinTime } = thread.receiveSteadily(10_000, period);
      t.true(sleeps > 9700, `${sleeps} sleeps`);
      t.true(spinTime / 10_000 < 0.002, `${spinTime} ms of spinning`);
    });
  }

  test(`${link}: a stream gets a sleeping receiver back to polling`, (t) => {
    const thread = new Thread(costs);
    thread.receiveSteadily(1000, 0.1);
    t.true(thread.receiveSteadily(300, 0.02).sleeps <= 256);
    t.is(thread.receiveSteadily(1000, 0.02).sleeps, 0);
  });

  test(`${link}: after a quiet time, only the first messages of a stream need a wake-up`, (t) => {
    const thread = new Thread(costs);
    thread.receiveSteadily(1000, 5);
    t.true(thread.receiveSteadily(1000, 0.02).sleeps <= 2);
  });

  test(`${link}: a peer's occasional pause costs one sleep`, (t) => {
    const [a, b] = [new Thread(costs), new Thread(costs)];
    for (let pause = 0; pause < 50; pause++) {
      t.true(a.receiveAt(a.now + 2));
      t.is(pingPong(a, b, 200), 1);
    }
  });

  for (const factor of [1, 20]) {
    test(`${link}: a ping-pong between sleepers gets back to polling, ${factor} times slower`, (t) => {
      // The two sides' probes may be any distance apart.
      for (let offset = 0; offset < 256; offset += 15) {
        const [a, b] = [0, 1].map(() => new Thread(slower(costs, factor)));
        a.receiveSteadily(1000, 0.15 * factor);
        b.receiveSteadily(1000 + offset, 0.15 * factor);
        t.false(a.policy.isSpinning && b.policy.isSpinning);
        pingPong(a, b, 300);
        t.is(pingPong(a, b, 1000), 0, `at an offset of ${offset}`);
      }
    });
  }
}

test('spinning stops where the peer can answer only once we sleep, as on one core', (t) => {
  const policy = new SpinPolicy();
  let [now, spins] = [0, 0];
  for (let message = 0; message < 10_000; message++) {
    policy.startGap(now);
    if (policy.isSpinning) spins++;
    while (policy.keepsSpinning(now)) now += 0.005;
    policy.startGap((now += 0.01));
    now += 0.005;
  }
  t.true(spins < 60, `${spins} spins`);
});
