/** `udapl/mpi`: programs of many ranks, with messages, collectives and one-sided windows. */
export { DatError } from '../../dat/index.js';
export type {
  AllToAllOptions,
  Collectives,
  IntoOptions,
  Operator,
  PartOptions,
  RootOptions,
  Widened,
} from './collective-calls.js';
export type { BuiltInOperator, OperatorName } from './collectives/kernels.js';
export type { Located } from './collectives/locations.js';
export type { Communicator, Grid, SplitOptions, World } from './communicator.js';
export { RankFailedError } from './errors.js';
export { init, type InitOptions } from './init.js';
export type {
  MatchedMessage,
  Messenger,
  NoMessage,
  ProbeOptions,
  ReceiveOptions,
  SendOptions,
  SendReceiveOptions,
} from './messenger.js';
export type { Message, Status } from './receive-kinds.js';
export { type Strided, strided, type StridedOptions } from './strided.js';
export type { GridOptions, Shift } from './topology.js';
export type { BigIntArray, NumberArray, TypedArray, TypedArrayType, TypeName } from './values.js';
export type {
  AccumulateOperator,
  Alike,
  AtomicOptions,
  FetchAccumulateOptions,
  GetOptions,
  LockOptions,
  PutOptions,
  WindowOptions,
} from './windows/options.js';
export type { Window } from './windows/window.js';
