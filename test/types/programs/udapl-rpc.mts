import { BehaviorSubject, interval, type Observable, of } from 'rxjs';
import {
  type CallContext,
  type Client,
  connect,
  connectPool,
  expose,
  type MemoryHandle,
  type RemoteMemory,
  serve,
} from 'udapl/rpc';

type Same<A, B> =
  (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? true : false;
/** `typeOf(value).is<T>(true)` compiles only if the type is exactly `T`, so `any` does not pass. */
declare function typeOf<Actual>(value: Actual): { is<T>(proof: Same<Actual, T>): void };

type Shape = { kind: 'circle'; radius: number } | { kind: 'square'; side: number };
type Json = null | boolean | number | string | Json[] | { [key: string]: Json };
interface Tree<Leaf> {
  leaf?: Leaf;
  children: Tree<Leaf>[];
}
type UserId = string & { readonly brand: 'user' };
class Point {
  x = 0;
  #secret = 0;
  norm(): number {
    return this.x + this.#secret;
  }
}
declare const handle: MemoryHandle;
declare const remote: RemoteMemory;

const service = {
  version: 3,
  greet: (name: string, { peer }: CallContext) => `${name} at ${peer.address}`,
  now: async () => new Date(),
  reset() {},
  refuse(): never {
    throw new Error();
  },
  page: (limit?: number) => [limit ?? 0],
  scaled: (factor = 1) => factor,
  who: (_: void, { peer }: CallContext) => peer.port,
  toggle: (on: boolean) => !on,
  area: (shape: Shape): Shape | undefined => shape,
  json: (value: Json): Json => value,
  tree: (tree: Tree<number>): Tree<number> => tree,
  user: (id: UserId) => id,
  opaque: (value: unknown): unknown => value,
  loose: (value: any): any => value,
  tuple: (pair: readonly [string, number?]) => pair,
  tensors: (input: Float32Array) => ({ input, bytes: Buffer.alloc(1), at: /x/, big: 1n }),
  point: (point: Point) => point,
  ticks: (periodMs: number) => interval(periodMs),
  state: () => new BehaviorSubject<Shape | null>(null),
  laterTicks: async () => of('tick'),
  async *lines(path: string) {
    yield { path };
  },
  either: (many: boolean) => (many ? of(1) : 'one'),
  sum: async (numbers: AsyncIterable<number>) => 0,
  doubled: (numbers$: Observable<number>) => numbers$,
  weights: () => expose(new Float32Array(4)),
  model: () => ({
    layers: [{ name: 'a', memory: handle }],
    byName: new Map([['a', handle]]),
    pair: [1, handle] as [number, MemoryHandle],
    spare: handle as MemoryHandle | null,
  }),
  forest: (): Tree<MemoryHandle> => ({ children: [] }),
  handles: () => of(new Set([handle])),
  upload: (input: { parts: RemoteMemory[] }) => input.parts.length,
  uploads: (parts: AsyncIterable<RemoteMemory>) => 0,
};
await serve(service);
const client = await connect<typeof service>({ port: 7471 });

// Names.
// @ts-expect-error '"gret"' is not assignable
await client.call('gret', 'Ada');
// @ts-expect-error '"version"' is not assignable
await client.call('version');
// @ts-expect-error '"toString"' is not assignable
await client.call('toString');
// @ts-expect-error '"ticks"' is not assignable
await client.call('ticks', 10);
// @ts-expect-error '"laterTicks"' is not assignable
await client.call('laterTicks');
// @ts-expect-error '"lines"' is not assignable
await client.call('lines', 'a');
// @ts-expect-error '"greet"' is not assignable
client.stream('greet', 'Ada');
// @ts-expect-error '"page"' is not assignable
client.stream$('page');

// Inputs and options.
// @ts-expect-error 'number' is not assignable to parameter of type 'string'
await client.call('greet', 1);
// @ts-expect-error Expected 2-3 arguments
await client.call('greet');
// @ts-expect-error Expected 2-3 arguments
client.stream$('ticks');
// @ts-expect-error 'string' is not assignable to parameter of type 'number'
client.stream('ticks', '10');
// @ts-expect-error parameter of type 'undefined'
await client.call('now', { timeout: 5 });
// @ts-expect-error is not assignable to parameter of type 'number
await client.call('page', 'all');
// @ts-expect-error 'side' does not exist
await client.call('area', { kind: 'circle', side: 1 });
// @ts-expect-error 'string' is not assignable to type 'number'
await client.call('tree', { children: [{ children: [{ leaf: 'x', children: [] }] }] });
// @ts-expect-error parameter of type 'UserId'
await client.call('user', 'Ada');
// @ts-expect-error 'Float64Array<ArrayBuffer>' is not assignable
await client.call('tensors', new Float64Array(1));
// @ts-expect-error 'window' does not exist
await client.call('greet', 'Ada', { window: 1 });
// @ts-expect-error '"drop"' is not assignable
client.stream('ticks', 10, { overflow: 'drop' });
// @ts-expect-error 'Observable<string>' is not assignable
await client.call('sum', of('1'));
// @ts-expect-error 'number[]' is not assignable
await client.call('sum', [1]);
// @ts-expect-error 'Observable<string>' is not assignable
await client.call('greet', of('Ada'));

// Results.
typeOf(client.call('greet', 'Ada', { timeout: 5 })).is<Promise<string>>(true);
typeOf(await client.call('now', undefined, { timeout: 5 })).is<Date>(true);
typeOf(client.call('reset')).is<Promise<void>>(true);
typeOf(client.call('refuse')).is<Promise<never>>(true);
typeOf([await client.call('page'), await client.call('page', 1)]).is<number[][]>(true);
typeOf([await client.call('scaled'), await client.call('who')]).is<number[]>(true);
typeOf(await client.call('toggle', Math.random() > 0.5)).is<boolean>(true);
typeOf(await client.call('area', { kind: 'square', side: 1 })).is<Shape | undefined>(true);
typeOf(await client.call('json', { a: [1, { b: null }] })).is<Json>(true);
typeOf(await client.call('tree', { children: [] })).is<Tree<number>>(true);
typeOf(await client.call('user', 'Ada' as UserId)).is<UserId>(true);
typeOf(await client.call('opaque', new Map())).is<unknown>(true);
typeOf(await client.call('loose')).is<any>(true);
typeOf(await client.call('tuple', ['a'])).is<readonly [string, number?]>(true);
typeOf(await client.call('tensors', new Float32Array(1))).is<ReturnType<typeof service.tensors>>(
  true,
);
// @ts-expect-error 'true' is not assignable to parameter of type 'false'
typeOf(await client.call('loose')).is<string>(true);

// An instance arrives as a plain object.
const point = await client.call('point', new Point());
typeOf(point.x).is<number>(true);
// @ts-expect-error Property 'norm' does not exist
point.norm();

// Streams.
typeOf(client.stream$('ticks', 10, { window: 8 })).is<Observable<number>>(true);
typeOf(client.stream$('state')).is<Observable<Shape | null>>(true);
typeOf(client.stream$('laterTicks')).is<Observable<string>>(true);
for await (const line of client.stream('lines', 'a')) typeOf(line).is<{ path: string }>(true);
typeOf(client.call('either', false)).is<Promise<'one'>>(true);
typeOf(client.stream$('either', true)).is<Observable<number | 'one'>>(true);
typeOf(await client.call('sum', of(1))).is<number>(true);
typeOf(client.stream$('doubled', client.stream('ticks', 1))).is<Observable<number>>(true);

// A handle arrives as remote memory, in either direction.
typeOf(await client.call('weights')).is<RemoteMemory>(true);
typeOf(await client.call('model')).is<{
  layers: { name: string; memory: RemoteMemory }[];
  byName: Map<string, RemoteMemory>;
  pair: [number, RemoteMemory];
  spare: RemoteMemory | null;
}>(true);
const forest: Tree<RemoteMemory> = await client.call('forest');
typeOf((await client.call('forest')).children[0].leaf).is<RemoteMemory | undefined>(true);
typeOf(client.stream$('handles')).is<Observable<Set<RemoteMemory>>>(true);
await client.call('upload', { parts: [handle] });
await client.call('uploads', of(handle));
// @ts-expect-error Type 'RemoteMemory' is missing
await client.call('upload', { parts: [remote] });
// @ts-expect-error 'Observable<RemoteMemory>' is not assignable
await client.call('uploads', of(remote));
// @ts-expect-error Property 'revoke' does not exist
(await client.call('weights')).revoke();
// @ts-expect-error '"execute"' is not assignable
expose(new Uint8Array(1), { access: ['execute'] });

// Pools.
const pool = await connectPool<typeof service>([{ port: 7471 }]);
typeOf(pool.map$('greet', ['Ada'], { concurrency: 2 })).is<Observable<string>>(true);
typeOf(pool.map$('weights', of(undefined))).is<Observable<RemoteMemory>>(true);
for await (const on of pool.map('toggle', new Set([true]))) typeOf(on).is<boolean>(true);
pool.map$('area', [{ kind: 'circle', radius: 1 }]);
pool.map$('upload', [{ parts: [handle] }]);
const asClient: Client<typeof service> = pool;
// @ts-expect-error 'number' is not assignable to type 'string'
pool.map$('greet', [1]);
// @ts-expect-error 'Observable<number>' is not assignable
pool.map('greet', of(1));
// @ts-expect-error '"ticks"' is not assignable
pool.map$('ticks', [1]);
// @ts-expect-error '"gret"' is not assignable
pool.map$('gret', ['Ada']);
// An item is a value, and never a stream.
// @ts-expect-error is not assignable
pool.map$('sum', [of(1)]);

// A service may be an instance, or be known only by an interface.
class Counter {
  count = 0;
  add(amount: number): number {
    return this.#bump(amount);
  }
  watch = (): Observable<number> => of(this.count);
  #bump(amount: number): number {
    return (this.count += amount);
  }
}
await serve(new Counter());
const counter = await connect<Counter>({ port: 7471 });
typeOf(await counter.call('add', 1)).is<number>(true);
typeOf(counter.stream$('watch')).is<Observable<number>>(true);
// @ts-expect-error '"count"' is not assignable
await counter.call('count', 1);

interface Store {
  get(key: string, context: CallContext): Promise<Uint8Array | undefined>;
  keys(): AsyncIterable<string>;
  compact?(level: number): boolean;
}
declare const implementation: Store;
await serve(implementation);
const store = await connect<Store>({ port: 7471 });
typeOf(await store.call('get', 'a')).is<Uint8Array | undefined>(true);
typeOf(store.stream$('keys')).is<Observable<string>>(true);
typeOf(await store.call('compact', 1)).is<boolean>(true);
// @ts-expect-error '"keys"' is not assignable
await store.call('keys', undefined);

// A handler in the call of `serve` gets the type of its context.
await serve({ port: (_, context) => typeOf(context).is<CallContext>(true) });
// @ts-expect-error is not assignable
await serve('service');

// Without a service's type, anything goes.
const untyped = await connect({ port: 7471 });
typeOf(await untyped.call('anything')).is<any>(true);
typeOf(untyped.stream$('anything', 1, { window: 1 })).is<Observable<any>>(true);
typeOf((await connectPool([])).map$('anything', [1, 'a'])).is<Observable<any>>(true);
typeOf(await (await connect<any>({ port: 7471 })).call('anything', 1)).is<any>(true);
// @ts-expect-error 'number' is not assignable to parameter of type 'string'
await untyped.call(1);

declare const mistaken: Client<{
  put(key: string, value: string): void;
  list(prefix: string, limit?: number): string[];
  wait(milliseconds: number, context: { signal: AbortSignal }): void;
}>;
// @ts-expect-error A handler takes one input
await mistaken.call('put', 'key');
// @ts-expect-error A handler takes one input
await mistaken.call('list', 'prefix');
await mistaken.call('wait', 5);
