import { createHook } from 'node:async_hooks';
import { setImmediate } from 'node:timers/promises';
import test from 'ava';
import { EventFlag } from '../../dist/ffi/libc/event-flag.js';
import { watchDescriptor } from '../../dist/ffi/libc/watch.js';
import { engine } from '../../dist/runtime/engine.js';

/** Adds an idle device that counts the engine's calls, and waits until the engine sleeps. */
async function addDevice(t, mode) {
  const device = {
    polls: 0,
    arms: 0,
    progress() {
      device.polls++;
      return false;
    },
    arm() {
      device.arms++;
      return false;
    },
  };
  engine.add(device, mode);
  t.teardown(() => engine.remove(device));
  await untilArmed(device);
  await setImmediate();
  device.polls = device.arms = 0;
  return device;
}

async function untilArmed(device) {
  for (const { arms } = device; device.arms === arms;) await setImmediate();
}

/** Makes calls that need not wait, and returns how often the event loop turned meanwhile. */
async function stream(calls) {
  let loopTurns = 0;
  for (let i = 0; i < calls; i++) {
    const done = engine.done();
    if (done !== SETTLED) loopTurns++;
    await done;
  }
  return loopTurns;
}
const SETTLED = engine.done();

/** Streams until the engine has paused. A slow moment shortens the stride, so it may take a while. */
async function untilPaused() {
  while (!engine.isPaused) await stream(1);
}

test.serial('a streaming application gets some polls, but far fewer than calls', async (t) => {
  const device = await addDevice(t, 'busy');
  engine.hold();
  t.teardown(() => engine.release());
  const calls = 256 * 20;
  do {
    device.polls = 0;
    await stream(calls);
  } while (device.polls > calls / 4);
  t.true(device.polls >= 19, `${device.polls} polls`);
});

test.serial('slow calls get a turn each', async (t) => {
  await addDevice(t, 'busy');
  engine.hold();
  t.teardown(() => engine.release());
  const wasStreaming = [];
  for (let i = 0; i < 400; i++) {
    for (const end = performance.now() + 0.1; performance.now() < end;);
    await engine.done();
    wasStreaming.push(engine.isStreaming);
  }
  // The first stride may be left over from quicker calls.
  t.false(wasStreaming.slice(350).includes(true));
});

test.serial('a stream that turns slow gets a turn within a few calls', async (t) => {
  const device = await addDevice(t, 'busy');
  engine.hold();
  t.teardown(() => engine.release());
  await stream(2000);
  await untilPaused();
  let calls = 0;
  for (const { polls } = device; device.polls === polls; calls++) {
    for (const end = performance.now() + 1; performance.now() < end;);
    await engine.done();
  }
  t.true(calls <= 16, `${calls} calls`);
});

test.serial('a paused engine resumes as soon as the application waits', async (t) => {
  const device = await addDevice(t, 'busy');
  engine.hold();
  t.teardown(() => engine.release());
  await untilPaused();
  const { polls } = device;
  for (let i = 0; i < 50; i++) await SETTLED;
  t.is(device.polls, polls);
  await new Promise((dispatch) => engine.schedule({ dispatch }));
  t.true(device.polls > polls);
});

test.serial('an engine that is left paused arms its devices from the event loop', async (t) => {
  const device = await addDevice(t, 'busy');
  engine.hold();
  await untilPaused();
  engine.release();
  t.is(device.arms, 0);
  await untilArmed(device);
  t.is(device.arms, 1);
});

for (const mode of ['adaptive', 'interrupt', 'busy']) {
  test.serial(`calls that never wait do not starve the event loop: ${mode}`, async (t) => {
    await addDevice(t, mode);
    let loopTurns = 0;
    const count = async () => {
      for (; loopTurns < 3; loopTurns++) await setImmediate();
    };
    void count();
    while (loopTurns < 3) await engine.done();
    t.is(loopTurns, 3);
  });
}

test.serial('a call during a yield has its result once the engine resumes', async (t) => {
  await addDevice(t, 'adaptive');
  while (engine.countImmediateCall()) await SETTLED;
  const order = [];
  engine.afterEventLoop(() => order.push('event loop'));
  order.push(await engine.resolved('result'));
  t.deepEqual(order, ['event loop', 'result']);
});

test.serial('a loop that wakes the engine after each sleep lets the event loop turn', async (t) => {
  const device = await addDevice(t, 'interrupt');
  let hasTurned = false;
  void setImmediate().then(() => (hasTurned = true));
  while (!hasTurned) {
    engine.wake();
    await new Promise((resolve) => engine.settle(resolve));
    for (let i = 0; i < 20; i++) await SETTLED;
  }
  t.true(device.arms > 0);
});

test.serial('a wake-up by a descriptor costs one poll, one arming and no immediate', async (t) => {
  const device = await addDevice(t, 'interrupt');
  const flag = new EventFlag();
  let [wakeUps, immediates] = [0, 0];
  const hook = createHook({ init: (_, type) => type === 'Immediate' && immediates++ }).enable();
  await new Promise((resolve) => {
    const watcher = watchDescriptor(flag.descriptor, () => {
      if (wakeUps++ < 100) {
        engine.noteEventLoopTurn();
        engine.wake();
        return;
      }
      watcher.close();
      resolve();
    });
    engine.hold();
    flag.raise();
  });
  hook.disable();
  engine.release();
  flag.close();
  // A thread that is preempted for its whole time budget does yield.
  t.true(immediates < 50, `${immediates} immediates`);
  t.true(device.arms <= 101 && device.polls <= 101 + immediates, JSON.stringify(device));
});

test.serial("a descriptor's wake-up builds no Error", async (t) => {
  const flag = new EventFlag();
  const stack = await new Promise((resolve) => {
    const watcher = watchDescriptor(flag.descriptor, () => {
      watcher.close();
      resolve(new Error().stack);
    });
    engine.hold();
    flag.raise();
  });
  engine.release();
  flag.close();
  t.notRegex(stack, /emit|node:dgram/);
});
