/** Runs the programs that its arguments name. Each leaves ids in some state, and does nothing more. */
import assert from 'node:assert/strict';
import { first, firstValueFrom, take } from 'rxjs';
import { createId } from 'udapl/cm';

const programs = {
  async connected(listener, port) {
    listener.unref().requests$.subscribe((request) => request.accept());
    await createId().unref().connect({ port });
    await createId({ portSpace: 'udp' }).join('239.255.0.8');
    const [subscribed, iterated] = ['tcp', 'udp'].map((portSpace) =>
      createId({ portSpace }).unref(),
    );
    await subscribed.listen({ host: '127.0.0.1' });
    subscribed.events$.subscribe();
    await iterated.listen();
    void iterated[Symbol.asyncIterator]().next();
  },
  listening(listener) {
    listener.unref().ref();
    setTimeout(() => {
      console.log('still here');
      listener.close();
    }, 100).unref();
  },
  async closedMidway(listener, port) {
    const id = createId();
    id.connect({ port });
    id.close();
    await listener.close();
  },
  async refusedUnheard(listener, port) {
    await listener.close();
    createId().connect({ port });
  },
  async mistakeUnheard(listener, port) {
    await listener.close();
    createId().connect({ port, privateData: new Uint8Array(9999) });
  },
  async lostRequests(listener, port) {
    const hasty = createId();
    const target = { port: (await hasty.listen({ answerTimeout: 1 })).port };
    const attempt = createId().connect(target);
    const expired = hasty.events$.pipe(first(({ type }) => type === 'request-expired'));
    const { request } = await firstValueFrom(expired);
    await assert.rejects(attempt);
    request.accept().then(() => assert.fail());
    await hasty.close();

    listener.requests$.pipe(take(1)).subscribe(async (id) => {
      void listener.close();
      const accepted = id.accept();
      void id.disconnect({ abrupt: true });
      await accepted.catch(() => void id.disconnect());
      await accepted;
    });
    await createId()
      .connect({ port })
      .catch(() => undefined);
  },
  async fakeTimers(listener) {
    await listener.close();
    const round = async () => {
      const hasty = createId();
      const patient = createId();
      const expiring = await hasty.listen({ answerTimeout: 5 });
      const silent = await patient.listen({ answerTimeout: Infinity });
      const connect = ({ port }, timeout) => createId().connect({ port, timeout });
      await assert.rejects(connect(expiring, Infinity), { reason: 'peer-rejected' });
      await assert.rejects(connect(silent, 5), { reason: 'timed-out' });
      await Promise.all([hasty.close(), patient.close()]);
    };
    const { mock } = await import('node:test');
    process.removeAllListeners('warning');
    mock.timers.enable();
    await round();
    mock.timers.reset();
    await round();
    console.log('done');
  },
  async refusedWithEvents(listener, port) {
    await listener.close();
    const id = createId();
    id.events$.subscribe(({ type, error }) => error && id.close().then(() => console.log(type)));
    id.connect({ port });
  },
  async throwingHandler(listener, port) {
    process.on('uncaughtException', ({ message }) => console.log(message));
    const id = createId();
    id.events$.subscribe(({ type }) => {
      if (type === 'route-resolved') for (const each of [id, listener]) each.close();
      throw new Error(type);
    });
    await id.resolveAddress({ port });
    await id.resolveRoute();
  },
};

for (const name of process.argv.slice(2)) {
  const listener = createId();
  const { port } = await listener.listen();
  await programs[name](listener, port);
}
