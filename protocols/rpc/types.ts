/** Derives a client's names, inputs and results from the type of its service. */
/* eslint-disable @typescript-eslint/no-explicit-any -- Only `any` lets a service go untyped. */
import type { Observable } from 'rxjs';
import type { SocketAddress } from '../../dat/index.js';
import type { MemoryHandle } from './memory-handle.js';
import type { RemoteMemory } from './remote-memory.js';

/** The second argument of a handler. */
export interface CallContext {
  /** Fires when the caller has timed out, aborted, unsubscribed or gone. */
  readonly signal: AbortSignal;
  /** The caller. It is the same object for all the calls of one connection. */
  readonly peer: SocketAddress;
}

export type Handler = (input: any, context: CallContext) => any;
export type UntypedService = Record<string, (input?: any) => any>;

type IsAny<T> = 0 extends 1 & T ? true : false;
type AnyFunction = (...all: any[]) => unknown;
type AnyStream<Item> = Observable<Item> | AsyncIterable<Item>;
/** Objects that the codec copies with their types, and that hold no handle. */
type Opaque = ArrayBufferView | ArrayBufferLike | Date | RegExp | Error;

/** `T`, with `To` wherever it has `From`. */
type Replace<T, From, To> =
  IsAny<T> extends true
    ? T
    : T extends From
      ? To
      : T extends Opaque | string | number | bigint | boolean
        ? T
        : T extends Map<infer Key, infer Value>
          ? Map<Replace<Key, From, To>, Replace<Value, From, To>>
          : T extends Set<infer Value>
            ? Set<Replace<Value, From, To>>
            : T extends ReadonlyMap<infer Key, infer Value>
              ? ReadonlyMap<Replace<Key, From, To>, Replace<Value, From, To>>
              : T extends ReadonlySet<infer Value>
                ? ReadonlySet<Replace<Value, From, To>>
                : T extends readonly unknown[]
                  ? ReplaceElements<T, From, To>
                  : T extends object
                    ? { [Key in keyof T as DataKey<T, Key>]: Replace<T[Key], From, To> }
                    : T;

/** Only a tuple is mapped. The compiler maps an array eagerly, which for a type like JSON never ends. */
type ReplaceElements<T extends readonly unknown[], From, To> = '0' extends keyof T
  ? { [Key in keyof T]: Replace<T[Key], From, To> }
  : T[number][] extends T
    ? T extends unknown[]
      ? Replace<T[number], From, To>[]
      : readonly Replace<T[number], From, To>[]
    : { [Key in keyof T]: Replace<T[Key], From, To> };

/** An instance arrives without its methods. */
type DataKey<T, Key extends keyof T> =
  IsAny<T[Key]> extends true ? Key : T[Key] extends AnyFunction ? never : Key;

type Received<T> = Replace<T, MemoryHandle, RemoteMemory>;
type Sent<T> = Replace<T, RemoteMemory, MemoryHandle>;

type Returned<Method> =
  IsAny<Method> extends true ? any : Method extends (...all: any[]) => infer R ? Awaited<R> : never;
/** The input of a method that has another second parameter. The compiler's error quotes it. */
type NotAHandler = 'A handler takes one input, and then a CallContext';
type Parameter<Method> = Method extends (...all: infer All) => unknown
  ? All extends []
    ? undefined
    : CallContext extends ('1' extends keyof All ? All[1] : unknown)
      ? All[0]
      : NotAHandler
  : never;
type ItemIn<T> =
  T extends Observable<infer Item> ? Item : T extends AsyncIterable<infer Item> ? Item : T;

/** Whether a method returns a stream: `boolean` if it may or may not. */
type Streams<R> =
  IsAny<R> extends true
    ? boolean
    : [R] extends [never]
      ? boolean
      : R extends AnyStream<unknown>
        ? true
        : false;

type NameOf<Service, IsStream> = {
  [Name in keyof Service]-?: NonNullable<Service[Name]> extends AnyFunction
    ? IsStream extends Streams<Returned<Service[Name]>>
      ? Name
      : never
    : never;
}[keyof Service] &
  string;

/** The names that `call` takes, and those that `stream` takes. */
export type CallName<Service> = NameOf<Service, false>;
export type StreamName<Service> = NameOf<Service, true>;

type AsInput<T> =
  IsAny<T> extends true ? T : T extends AnyStream<unknown> ? AnyStream<Sent<ItemIn<T>>> : Sent<T>;

/** What a client gives for a method of its service. */
export type InputOf<Method> = AsInput<Parameter<Method>>;
export type Items<T> = Iterable<T> | AnyStream<T>;
/** The item of a map cannot be a stream. */
export type MapItemOf<Method> = Sent<Exclude<Parameter<Method>, AnyStream<unknown>>>;
/** What a client gets from a method, and from a streaming one. */
export type ResultOf<Method> = Received<Exclude<Returned<Method>, AnyStream<unknown>>>;
export type ItemOf<Method> = Received<ItemIn<Returned<Method>>>;

/** The arguments after a method's name. The input may be left out if the handler allows that. */
export type Arguments<Method, Options> =
  undefined extends Parameter<Method>
    ? [input?: InputOf<Method>, options?: Options]
    : [input: InputOf<Method>, options?: Options];
