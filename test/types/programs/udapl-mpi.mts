import { init } from 'udapl/mpi';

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
