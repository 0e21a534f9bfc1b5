/** Programs on a fake port that need a process of their own, to end or to fake the timers. */
import assert from 'node:assert/strict';
import { mock } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { firstValueFrom } from 'rxjs';
import { fakeDriver, replyTo, requestOf } from '../fake-driver.js';

const HASTY = { timeout: 1, retries: 0 };
const respond = (sent) => (sent.to.lid === 2 ? replyTo(sent, { status: 0x100 }) : undefined);
const { open, deliver } = fakeDriver({ respond });
const device = open();
const port = device.port();

const programs = {
  async failures() {
    port.nodeInfo({ lid: 1 }, HASTY);
    port.nodeInfo({ lid: 2 }).then(() => assert.fail());
    const handled = device.serve({
      managementClass: 9,
      handler: () => port.nodeInfo({ lid: 3 }, HASTY),
    });
    const streamed = device.serve({ managementClass: 10 });
    streamed.requests$.subscribe(async () => await port.nodeInfo({ lid: 4 }, HASTY));
    for (const managementClass of [9, 10]) deliver(requestOf({ managementClass }));
    await assert.rejects(port.nodeInfo({ lid: 5 }, HASTY));
    for (const service of [handled, streamed]) service.close();
  },
  mistake() {
    port.nodeInfo({ lid: 0 });
  },
  async references() {
    const service = device.serve({ managementClass: 9 });
    assert.equal(service.unref().ref(), service);
    // Only the service keeps the process alive until this timer fires.
    await sleep(50, undefined, { ref: false });
    console.log('alive');
    service.requests$.subscribe();
    const looping = device.serve({ managementClass: 10 }).unref();
    void looping[Symbol.asyncIterator]().next();
    service.unref();
    console.log('unreferenced');
  },
  async fakeTimers() {
    const round = async () => {
      await assert.rejects(port.nodeInfo({ lid: 1 }, HASTY), { code: 'DAT_TIMEOUT_EXPIRED' });
      const service = device.serve({ managementClass: 9 });
      deliver(requestOf());
      await firstValueFrom(service.requests$);
      service.close();
    };
    // Closing under fake timers must release what was started under real ones.
    const early = device.serve({ managementClass: 10 });
    process.removeAllListeners('warning');
    mock.timers.enable();
    early.close();
    await round();
    mock.timers.reset();
    await round();
    console.log('done');
  },
};

await programs[process.argv[2]]();
