/** Leaves one thing outstanding, and says whether that kept the process alive. */
import { connected } from './connected.js';

const { ia, evd, a, b, lmr } = await connected({ progress: process.argv[3] });
const ignore = () => undefined;

const situations = {
  idle: ignore,
  posted: () => a.postReceive(lmr),
  unsubscribed: () => evd.events$.subscribe().unsubscribe(),
  'timed-out': () => a.receive(lmr, { timeout: 1 }).catch(ignore),
  logged: () =>
    a.receive(lmr, { timeout: 1 }).catch((error) => [JSON.stringify(error), { ...error }]),
  'flushed-unawaited': () => {
    a.receive(lmr);
    b.send(lmr);
    b.send(lmr);
    b.close();
    b.send(lmr);
  },
  listening: () => ia.listen(),
  subscribed: () => evd.events$.subscribe(),
  waiting: () => evd.wait(),
  receiving: () => a.receive(lmr),
  'awaiting-closed': () => a.closed,
  'awaiting-completion': () => a.receive(lmr, { timeout: 1 }).catch((error) => error.completion),
};

// An unreferenced timer fires only if something else keeps the process alive.
setTimeout(() => {
  console.log('alive');
  ia.close();
}, Number(process.argv[4])).unref();
situations[process.argv[2]]();
