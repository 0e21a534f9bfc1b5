/** The steps of `createWindow`: the ranks exchange descriptors, and agree on a way of access. */
import { constants } from 'node:buffer';
import { isIP } from 'node:net';
import { DatError, RemoteSegment } from '../../../dat/index.js';
import type { Coroutine } from '../../../runtime/coroutine.js';
import { HostMemory } from '../../../runtime/host-memory.js';
import { checkBoolean, checkChoice, checkInteger } from '../../../support/arguments.js';
import { printable } from '../../../support/printable.js';
import { blockOf } from '../collectives/blocks.js';
import type { Group, Steps } from '../collectives/group.js';
import { allGather } from '../collectives/movement.js';
import { protocolViolation } from '../errors.js';
import type { Job } from '../job.js';
import {
  allocate,
  elementSize,
  isCompatible,
  isTypedArray,
  nameOf,
  Type,
  typeOf,
} from '../values.js';
import { type Access, Area, WORD_SIZE } from './access.js';
import { controlSize } from './lock.js';
import { MappedMemory, mappedSize } from './mapped-memory.js';
import type { WindowOptions } from './options.js';
import { RdmaAccess, type RemotePart, ServedAccess } from './rdma-access.js';
import { TOKEN_SIZE } from './rma-network.js';
import {
  MAX_ELEMENTS,
  type NewMemory,
  RegisteredMemory,
  type Source,
  type WindowMemory,
} from './window-memory.js';

export interface Created {
  readonly memory: WindowMemory;
  /** By rank. */
  readonly accesses: readonly Access[];
}

type SegmentFields = Parameters<typeof RemoteSegment.from>[0];

/** What the ranks exchange. It is serialised, so the field names are wire format. */
interface Descriptor {
  readonly type: Type;
  readonly shared: boolean;
}

interface MappedDescriptor extends Descriptor {
  readonly size: number;
}

interface RegisteredDescriptor extends Descriptor {
  readonly host: string;
  readonly port: number;
  readonly token: Uint8Array;
  readonly window: number;
  readonly areas: readonly SegmentFields[];
  readonly atomics: boolean;
  readonly connectsAll: boolean;
  readonly isSymmetric: boolean;
}

const NO_MEMORY = { address: 0, length: 0, key: 0 };
const MAX_PROBLEM_LENGTH = 500;

/**
 * Checks the options, registers this rank's memory, and returns the steps. They return an error,
 * and do not throw it, if every rank has met it alike: the job can then go on.
 */
export function prepareCreation(
  job: Job,
  ranks: number,
  source: Source,
  { connect = 'host', shared = false }: WindowOptions,
): Steps<Created | DatError> {
  const connectsAll = checkChoice('connect', connect, ['host', 'all']) === 'all';
  if (!checkBoolean('shared', shared)) {
    const memory = new RegisteredMemory(job.rma, source, ranks);
    return (group) => createRegistered(job, group, memory, connectsAll);
  }
  if (!isTypedArray(source)) return (group) => createMapped(job, group, source);
  const message = 'A shared window makes its own memory: give it a type and a length, not an array';
  throw new DatError('DAT_INVALID_PARAMETER', message);
}

/** Returns each rank's descriptor, of which only the fields of `Descriptor` have been validated. */
function* exchange<T extends Descriptor>(group: Group, own: T): Coroutine<T[]> {
  const descriptors = (yield* allGather(group, blockOf(own))) as (Partial<T> | null)[];
  return descriptors.map((descriptor, rank) => {
    const { worldRank } = group.members[rank];
    const { type, shared } = validated(worldRank, () => ({
      type: checkInteger('type', descriptor?.type, 0, Type.buffer),
      shared: checkBoolean('shared', descriptor?.shared),
    }));
    const differs = (how: string): DatError =>
      new DatError('DAT_INVALID_PARAMETER', `Rank ${worldRank} made its window ${how}`);
    if (!isCompatible(type, allocate(own.type, 0))) {
      throw differs(`of ${nameOf(type)} where this rank has ${nameOf(own.type)}`);
    }
    if (shared !== own.shared) throw differs(`with shared: ${shared}, unlike this rank`);
    return descriptor as T;
  });
}

function validated<T>(worldRank: number, read: () => T): T {
  try {
    return read();
  } catch (error) {
    const { message } = error as Error;
    throw protocolViolation(`Rank ${worldRank} described its window wrongly: ${message}`);
  }
}

function* createRegistered(
  job: Job,
  group: Group,
  memory: RegisteredMemory,
  connectsAll: boolean,
): Coroutine<Created> {
  const { rma } = job;
  const { host, port, token, isSymmetric } = rma.listener;
  const descriptors = yield* exchange<RegisteredDescriptor>(group, {
    type: typeOf(memory.data),
    shared: false,
    host,
    port,
    token,
    window: memory.id,
    areas: memory.areas.map((area) => {
      const { address, length, key } = area ?? NO_MEMORY;
      return { address, length, key };
    }),
    atomics: job.adapter.attributes.atomics,
    connectsAll,
    isSymmetric,
  });
  const parts = descriptors.map((descriptor, rank) => {
    const { worldRank } = group.members[rank];
    return validated(worldRank, () => partOf(descriptor, worldRank, group.size));
  });
  const toAll = descriptors.some((descriptor) => descriptor.connectsAll);
  const ahead = parts
    .map(({ listener }) => listener)
    .filter(({ worldRank }) => toAll || job.isOnThisHost(worldRank));
  yield* rma.connect(ahead);
  const Kind = descriptors.every(({ atomics }) => atomics) ? RdmaAccess : ServedAccess;
  return { memory, accesses: parts.map((part) => new Kind(rma, part, memory.segmentOf)) };
}

function partOf(descriptor: RegisteredDescriptor, worldRank: number, ranks: number): RemotePart {
  const { host, token, type, isSymmetric } = descriptor;
  for (const flag of ['atomics', 'connectsAll', 'isSymmetric'] as const)
    checkBoolean(flag, descriptor[flag]);
  const port = checkInteger('port', descriptor.port, 1, 65535);
  const window = checkInteger('window', descriptor.window, 0, 2 ** 32 - 1);
  if (typeof host !== 'string' || isIP(host) === 0) throw new Error('it has no IP address');
  if (!(token instanceof Uint8Array) || token.length !== TOKEN_SIZE)
    throw new Error('it has no token');
  const areas = [Area.data, Area.control].map((area) => RemoteSegment.from(descriptor.areas[area]));
  const [data, control] = areas;
  const fits = (area: RemoteSegment, unit: number): boolean =>
    area.length % unit === 0 && area.address % BigInt(unit) === 0n;
  if (!fits(data, elementSize(type)) || !fits(control, WORD_SIZE))
    throw new Error('its memory is not aligned');
  if (control.length !== controlSize(ranks)) throw new Error('its locks have the wrong size');
  return { listener: { worldRank, host, port, token, isSymmetric }, window, areas };
}

/** Rank 0 makes the memory, and keeps it open until the others have mapped it. */
function* createMapped(job: Job, group: Group, own: NewMemory): Coroutine<Created | DatError> {
  const { members, rank } = group;
  const descriptors = yield* exchange<MappedDescriptor>(group, { ...own, shared: true });
  const unit = elementSize(own.type);
  const sizes = descriptors.map(({ size }, i) =>
    validated(
      members[i].worldRank,
      () => unit * checkInteger('its length', size / unit, 0, MAX_ELEMENTS),
    ),
  );
  const away = members.findIndex(({ worldRank }) => !job.isOnThisHost(worldRank));
  if (away !== -1) {
    const where = `rank ${away} is not on the host of rank ${rank}`;
    const message = `A shared window needs all its ranks on one host, but ${where}`;
    return new DatError('DAT_INVALID_PARAMETER', message);
  }
  const size = mappedSize(sizes);
  if (size > constants.MAX_LENGTH) {
    const message = `A shared window has at most ${constants.MAX_LENGTH} bytes in all, not ${size}`;
    return new DatError('DAT_LENGTH_ERROR', message);
  }
  let memory: HostMemory | undefined;
  let problem: string | null = null;
  const map = (open: () => HostMemory): void => {
    try {
      memory = open();
    } catch (error) {
      problem = (error as Error).message;
    }
  };
  let created: Created | undefined;
  try {
    if (rank === 0) map(() => HostMemory.create(size));
    const [handle] = yield* allGather(group, blockOf(memory?.handle ?? null));
    if (rank !== 0) map(() => HostMemory.open(handle, size));
    const problems = yield* allGather(group, blockOf(problem));
    const failed = problems.findIndex((each) => each !== null);
    if (failed !== -1 || memory === undefined) return couldNotMap(failed, problems[failed]);
    const mapped = new MappedMemory(memory, own.type, sizes, rank);
    return (created = { memory: mapped, accesses: mapped.accesses });
  } finally {
    if (created === undefined) memory?.release();
    else memory?.stopSharing();
  }
}

function couldNotMap(rank: number, problem: unknown): DatError {
  const why = typeof problem === 'string' ? printable(problem.slice(0, MAX_PROBLEM_LENGTH)) : '';
  const message = `Rank ${rank} could not map a shared window. ${why}`;
  return new DatError('DAT_INSUFFICIENT_RESOURCES', message);
}
