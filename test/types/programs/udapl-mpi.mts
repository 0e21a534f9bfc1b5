import {
  init,
  type IntoOptions,
  type Operator,
  type RootOptions,
  strided,
  type Widened,
} from 'udapl/mpi';

const world = await init();

// @ts-expect-error Property 'to' is missing
await world.send(1, { tag: 0 });
// @ts-expect-error Argument of type '"mean"' is not assignable
await world.allReduce(1, 'mean');
// @ts-expect-error is not assignable to parameter of type
await world.allReduce(BigInt64Array.of(1n), (left: number, right: number) => left + right);

// Some results are absent: away from the root, for a null color, and from a null rank.
// @ts-expect-error possibly 'undefined'
(await world.reduce(1, 'sum')).toFixed();
// @ts-expect-error possibly 'null'
(await world.split(world.rank > 0 ? 1 : null)).rank;
// @ts-expect-error possibly 'undefined'
(await world.receive<Int32Array>({ from: world.rank > 0 ? 0 : null })).data.length;

// @ts-expect-error is of type 'unknown'
(await world.receive()).data.length;
// @ts-expect-error Property 'finalize' does not exist
await (await world.split(0)).finalize();

// A window takes only its own type of element.
const window = await world.createWindow(Float64Array, 8);
await window.put(new Float64Array(8), { to: 0 });
// @ts-expect-error Argument of type 'Int32Array
await window.put(new Int32Array(8), { to: 0 });
// @ts-expect-error Argument of type 'bigint'
await window.put(1n, { to: 0 });
// @ts-expect-error Argument of type '"mean"' is not assignable
await window.accumulate(1, 'mean', { to: 0 });
(await window.fetchAccumulate(1, 'replace', { to: 0 })).toFixed();
(await window.fetchAccumulate(new Float64Array(2), 'max', { to: 0 })).subarray(1);

// A strided view stands for its type of array.
const column = strided(new Float64Array(8), { shape: [4], strides: [2] });
(await window.get({ from: 0, into: column })) satisfies typeof column;
(await world.allReduce(column, (a, b) => a + b, { into: column })) satisfies Float64Array;
(await world.broadcast(column, { into: column })) satisfies Float64Array;
(await world.broadcast(world.rank > 0 ? undefined : column)) satisfies Float64Array;
(await world.broadcast(column.array, { into: column })) satisfies Float64Array;
(await world.allGather(column, { into: [column, column.array] })) satisfies Float64Array[];
(await world.allToAll([column, column.array], { into: column })) satisfies Float64Array[];
(await world.scatter(column, {
  counts: Int32Array.of(1),
  displacements: [0],
})) satisfies Float64Array;
// @ts-expect-error is not assignable to type
await world.broadcast(new Int32Array(4), { into: column });
// @ts-expect-error No overload matches this call
await world.scatter(['a', 'b'], { counts: [1, 1] });

(await world.reduceScatter(new Int32Array(4), 'bit-or', { counts: [4] })) satisfies Int32Array;
(await world.reduceScatter([1, 2], 'sum')) satisfies number;
(await world.allReduce(world.rank > 0, 'and')) satisfies boolean;
// @ts-expect-error possibly 'undefined'
(await world.exclusiveScan(1, 'sum')).toFixed();

// Only a value with a location takes the operators that need one.
(await world.allReduce({ value: 1.5, location: 0 }, 'min-location')).location satisfies number;
const pair = { value: new Float32Array(2), location: new Int32Array(2) };
(await world.scan(pair, 'max-location', { into: pair })).value satisfies Float32Array;
(await world.reduceScatter(pair, 'max-location')).location satisfies Int32Array;
// @ts-expect-error Argument of type '"min-location"' is not assignable
await world.allReduce(1, 'min-location');
// @ts-expect-error Argument of type '"min-location"' is not assignable
await world.allReduce({ value: pair.value, location: 0 }, 'min-location');

export const settings: { name: string } | undefined = await world.broadcast(undefined);
(await world.broadcast(undefined, { into: column })) satisfies Float64Array;

// Generic code keeps its types.
export const sum = <T,>(data: T, options: IntoOptions): Promise<Widened<T>> =>
  world.allReduce(data, 'sum', options);
export const total = <T extends Float64Array>(data: T): Promise<Float64Array> =>
  world.allReduce(data, 'sum', { into: data });
export const share = <T,>(data: T, options: RootOptions<T>): Promise<Widened<T>> =>
  world.broadcast(data, options);
export const fold = <T,>(data: T, operator: Operator<T>): Promise<Widened<T>> =>
  world.scan(data, operator);

const grid = await world.createGrid({ dimensions: [4, null], periodic: true });
(await grid.duplicate()).coordinates satisfies readonly number[];
await grid.sendReceive(1, grid.shift(0));
(await grid.exchange([column, column.array], { into: [column, null] }))[0] satisfies
  Float64Array | undefined;
// @ts-expect-error possibly 'undefined'
(await grid.exchange([1, 2]))[0].toFixed();
// @ts-expect-error possibly 'null'
(await world.createCommunicator([0])).rank;
// @ts-expect-error Property 'shift' does not exist
world.self.shift(0);
