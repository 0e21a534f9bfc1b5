/** Leaves ids in the state that its argument names, and then does nothing more. */
import { createId } from 'udapl/cm';

const listener = createId();
const { port } = await listener.listen();

const programs = {
  async connected() {
    listener.requests$.subscribe((request) => request.accept());
    await createId().connect({ port });
    await createId({ portSpace: 'udp' }).join('239.255.0.8');
    await listener.close();
  },
  listening() {
    setTimeout(() => {
      console.log('still here');
      listener.close();
    }, 100).unref();
  },
  async closedMidway() {
    const id = createId();
    id.connect({ port });
    id.close();
    await listener.close();
  },
  async refusedUnheard() {
    await listener.close();
    createId().connect({ port });
  },
  async refusedWithEvents() {
    await listener.close();
    const id = createId();
    id.events$.subscribe(({ type, error }) => error && id.close().then(() => console.log(type)));
    id.connect({ port });
  },
  async throwingHandler() {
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

await programs[process.argv[2]]();
