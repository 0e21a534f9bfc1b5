/** A rank that calls init from a getter among the options of init. */
import { init } from 'udapl/mpi';

let inner;
const adapterOptions = {
  get progress() {
    inner ??= init();
    return 'adaptive';
  },
};
const { code } = await init({ adapterOptions }).catch((error) => error);
console.log(code, String((await inner).size));
