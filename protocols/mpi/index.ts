/** `udapl/mpi`: programs of many ranks, with messages, collectives and one-sided windows. */
export type { OperatorName } from './collectives/kernels.js';
export type { Communicator, World } from './communicator.js';
export type { IntoOptions, Operator, RootOptions, SplitOptions, Widened } from './communicator.js';
export { RankFailedError } from './errors.js';
export { init, type InitOptions } from './init.js';
export type { Message, NoMessage, ProbeOptions, ReceiveOptions } from './messenger.js';
export type { SendOptions, SendReceiveOptions, Status } from './messenger.js';
export type { BigIntArray, NumberArray, TypedArray, TypedArrayType, TypeName } from './values.js';
export type { Window } from './windows/window.js';
export type { Alike, AtomicOptions, GetOptions, PutOptions } from './windows/window.js';
