/**
 * A model checker for two threads that share memory under x86's ordering (TSO). A store waits in its
 * thread's store buffer, where only that thread sees it, until it is flushed: at any time, in order,
 * and at the latest by a fence or an atomic exchange.
 *
 * A thread is a function of a `Machine`. It must be deterministic, so that its next step depends
 * only on the results of its earlier steps, and can be found by running it again with those.
 */

class Suspended extends Error {}
const SUSPENDED = new Suspended();

/** Gives a thread the results of its earlier steps, and stops it at the first new step. */
class Machine {
  next = undefined;
  #position = 0;
  #results;

  constructor(results) {
    this.#results = results;
  }

  get #isReplaying() {
    return this.#position < this.#results.length;
  }

  #step(step) {
    if (this.#isReplaying) return this.#results[this.#position++];
    // The thread may catch this and go on, so only the first new step counts.
    this.next ??= step;
    throw SUSPENDED;
  }

  load = (word) => this.#step({ kind: 'load', word });
  store = (word, value) => this.#step({ kind: 'store', word, value });
  exchange = (word, value) => this.#step({ kind: 'exchange', word, value });
  fence = () => this.#step({ kind: 'fence' });
  /** Returns `true` in some executions and `false` in the others. */
  choose = () => this.#step({ kind: 'choose' });
  ring = () => this.#step({ kind: 'ring' });
  /** Waits for the doorbell. `isDone` is whether the thread may sleep for ever. */
  sleep = (isDone) => this.#step({ kind: 'sleep', isDone });
  /** Executions for which `describe` returns the same string go on alike, and so are merged. */
  checkpoint = (describe) =>
    this.#step({ kind: 'checkpoint', key: this.#isReplaying ? undefined : describe() });
  /** Ends the set-up, which the first thread and then the second runs with no interleaving. */
  start = () => this.#step({ kind: 'start' });
}

let positions = 0;

/** A point in a thread's execution: a node in the graph of its steps' results. */
class Position {
  id = positions++;
  #children = new Map();
  #thread;
  #results;
  #checkpoints;

  constructor(thread, results = [], checkpoints = new Map()) {
    const machine = new Machine(results);
    try {
      thread(machine);
    } catch (error) {
      if (machine.next === undefined) throw error;
    }
    this.step = machine.next;
    this.#thread = thread;
    this.#results = results;
    this.#checkpoints = checkpoints;
  }

  after(result) {
    if (!this.#children.has(result)) this.#children.set(result, this.#follow(result));
    return this.#children.get(result);
  }

  #follow(result) {
    const next = new Position(this.#thread, [...this.#results, result], this.#checkpoints);
    const { kind, key } = next.step;
    if (kind !== 'checkpoint') return next;
    if (!this.#checkpoints.has(key)) this.#checkpoints.set(key, next.after());
    return this.#checkpoints.get(key);
  }
}

/** Returns a copy of `state` with changes to one of its threads, and a line for its trace. */
function change(state, side, event, changes, memory = state.memory) {
  const threads = state.threads.with(side, { ...state.threads[side], ...changes });
  return { threads, memory, side, event, previous: state };
}

function flush(state, side) {
  const [{ word, value }, ...buffer] = state.threads[side].buffer;
  const memory = { ...state.memory, [word]: value };
  return change(state, side, { kind: 'flush', word, value }, { buffer }, memory);
}

/** Returns the states that a thread's next step can lead to: none if the step must wait. */
function advance(state, side) {
  const { position, buffer, isRung } = state.threads[side];
  const { step } = position;
  const { kind, word, value } = step;
  const next = (result, changes, memory) =>
    change(state, side, step, { position: position.after(result), ...changes }, memory);
  const stored = state.memory[word] ?? 0;
  switch (kind) {
    case 'load':
      return [next(buffer.findLast((store) => store.word === word)?.value ?? stored)];
    case 'store':
      return [next(undefined, { buffer: [...buffer, step] })];
    case 'exchange':
      return buffer.length > 0 ? [] : [next(stored, {}, { ...state.memory, [word]: value })];
    case 'fence':
      return buffer.length > 0 ? [] : [next()];
    case 'choose':
      return [next(true), next(false)];
    case 'ring':
      return [change(next(), 1 - side, { kind: 'is rung' }, { isRung: true })];
    case 'sleep':
      return isRung ? [next(undefined, { isRung: false })] : [];
    case 'start':
      return [next()];
  }
}

/** Steps that the other thread can neither see nor affect, so that one order of them is enough. */
const LOCAL_STEPS = ['store', 'fence', 'choose', 'start'];

function successors(state) {
  for (const side of [0, 1]) {
    if (!LOCAL_STEPS.includes(state.threads[side].position.step.kind)) continue;
    const states = advance(state, side);
    if (states.length > 0) return states;
  }
  return [0, 1].flatMap((side) => [
    ...(state.threads[side].buffer.length > 0 ? [flush(state, side)] : []),
    ...advance(state, side),
  ]);
}

function setUp(threads) {
  let state = {
    threads: threads.map((thread) => ({ position: new Position(thread), buffer: [] })),
    memory: {},
  };
  for (const side of [0, 1]) {
    while (state.threads[side].position.step.kind !== 'start') {
      [state] = advance(state, side);
      if (state.threads[side].buffer.length > 0) state = flush(state, side);
    }
  }
  return { ...state, previous: undefined };
}

const keyOf = ({ threads, memory }) =>
  JSON.stringify([
    threads.map(({ position, buffer, isRung }) => [position.id, buffer, !isRung]),
    memory,
  ]);

function traceOf(state) {
  const lines = [];
  for (; state.previous !== undefined; state = state.previous) {
    lines.unshift(`${'AB'[state.side]}: ${Object.values(state.event).join(' ')}`);
  }
  return lines;
}

/**
 * Runs every interleaving of two threads, until both sleep with no doorbell and no buffered store.
 * Returns how many such ends there are, or the steps to one in which a thread is not done.
 */
export function explore(threads) {
  const seen = new Set();
  const stack = [setUp(threads)];
  let ends = 0;
  while (stack.length > 0) {
    const state = stack.pop();
    const states = successors(state);
    if (states.length === 0) {
      if (state.threads.every(({ position }) => position.step.isDone)) ends++;
      else return { lostWakeUp: traceOf(state) };
    }
    for (const next of states) {
      const key = keyOf(next);
      if (!seen.has(key)) stack.push(next);
      seen.add(key);
    }
  }
  return { ends, states: seen.size };
}
