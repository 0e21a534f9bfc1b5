/** A rank that gives up on init, by the means that the argument names. */
import assert from 'node:assert/strict';
import { init } from 'udapl/mpi';

await assert.rejects(init({ adapterOptions: { links: ['none'] } }), { message: /links/ });

const controller = new AbortController();
const limit = process.argv[2] === 'signal' ? { signal: controller.signal } : { timeout: 1 };
const calls = [init({ adapter: 'soft', adapterOptions: { links: ['tcp'] }, ...limit }), init()];
controller.abort();
console.log((await Promise.allSettled(calls)).map(({ reason }) => reason.code).join(' '));
