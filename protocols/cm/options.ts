/** The options that ids of both port spaces take, and their checks. */
import { networkInterfaces } from 'node:os';
import {
  type AdapterOptions,
  DatError,
  type InterfaceAdapter,
  type PortSpace,
  type PrivateDataOptions,
  ProtectionZone,
  type ResolveAddressOptions,
  type ResolveRouteOptions,
  type WaitOptions,
} from '../../dat/index.js';
import { MAX_TIMEOUT, WAIT_OPTIONS } from '../../runtime/pending.js';
import {
  checkBoolean,
  checkChoice,
  checkInteger,
  invalidParameter,
  readOptions,
  show,
} from '../../support/arguments.js';
import { MAX_BACKLOG } from '../../support/connection-options.js';
import { interfaceAddresses } from '../../support/ip.js';
import {
  ADAPTER_OPTIONS,
  type AdapterChoice,
  checkAdapterChoice,
} from '../common/adapter-choice.js';
import type { BacklogLimits } from './backlog.js';
import { FRAMED, PADDED, type PrivateDataFormat } from './private-data.js';

export interface IdOptions {
  /**
   * `'tcp'` (`RDMA_PS_TCP`), the default, for connections; `'udp'` (`RDMA_PS_UDP`) for datagrams
   * and multicast.
   */
  readonly portSpace?: PortSpace;
  /**
   * The only adapter that the id may use: a name as for `openAdapter`, or one that is open. The
   * default is `UDAPL_ADAPTER`. Without either, the id's local address selects the adapter.
   */
  readonly adapter?: string | InterfaceAdapter;
  /**
   * Options of `openAdapter`, for each adapter that the id opens. Setting `address` or `devicePort`
   * keeps the id on one adapter: the one that `adapter` names, or else the default.
   */
  readonly adapterOptions?: AdapterOptions;
  /** The zone for the id's endpoint, which also selects the adapter. By default ids share one. */
  readonly zone?: ProtectionZone;
  /** Sends private data with its length, so that it arrives unpadded. Both ends must set it. */
  readonly framePrivateData?: boolean;
}

/** Where to bind. `timeout`, 30 seconds by default, and `signal` limit a host name's lookup. */
export interface BindOptions extends WaitOptions {
  /**
   * A local address or name, which selects its device. `0.0.0.0` means every IPv4 address of every
   * device, and `::` every address. No host means the same as `::`, but only loopback on `soft`.
   */
  readonly host?: string;
  /** A network interface, in place of `host`. Its first address is used, IPv4 if it has any. */
  readonly interface?: string;
  /** 0, the default, picks a free one. */
  readonly port?: number;
}

export interface ListenOptions extends BindOptions {
  /** How many requests may be unanswered before more are rejected; 1024 by default. */
  readonly backlog?: number;
  /** Milliseconds after which a request that nobody has answered is rejected; 10 s by default. */
  readonly answerTimeout?: number;
}

/**
 * The options of `connect` in both port spaces. With a `port`, `connect` first resolves the
 * address. It also resolves the route, unless `resolveRoute` has done so.
 */
export interface DialOptions
  extends ResolveAddressOptions, ResolveRouteOptions, PrivateDataOptions {}

/** The checked options of `createId`. The ids of a listener's requests inherit them. */
export interface IdSettings extends AdapterChoice {
  readonly portSpace: PortSpace;
  readonly zone: ProtectionZone | undefined;
  readonly format: PrivateDataFormat;
}

/** Where to bind. No host, or a wildcard, may cover several addresses. */
export interface BindAddress {
  readonly host: string | undefined;
  readonly port: number;
}

export const BIND_OPTIONS = ['host', 'interface', 'port'] as const;
export const LISTEN_OPTIONS = [
  ...BIND_OPTIONS,
  ...WAIT_OPTIONS,
  'backlog',
  'answerTimeout',
] as const;
export const DIAL_OPTIONS = ['host', 'port', 'privateData', ...WAIT_OPTIONS] as const;

const ID_OPTIONS = ['portSpace', ...ADAPTER_OPTIONS, 'zone', 'framePrivateData'] as const;
const DEFAULT_BACKLOG = 1024;
const DEFAULT_ANSWER_TIMEOUT_MS = 10_000;

export function checkIdOptions(given: IdOptions): IdSettings {
  const options = readOptions('an id', given, ID_OPTIONS);
  const { portSpace = 'tcp', zone, framePrivateData = false } = options;
  if (zone !== undefined && !(zone instanceof ProtectionZone)) {
    throw invalidParameter('zone', 'a protection zone', zone);
  }
  const { adapter = zone?.adapter, adapterOptions } = options;
  const choice = checkAdapterChoice({ adapter, adapterOptions });
  if (zone !== undefined && zone.adapter !== choice.adapter) {
    throw new DatError('DAT_INVALID_PARAMETER', 'A zone settles the adapter; leave adapter out');
  }
  return {
    ...choice,
    portSpace: checkChoice('portSpace', portSpace, ['tcp', 'udp']),
    zone,
    format: checkBoolean('framePrivateData', framePrivateData) ? FRAMED : PADDED,
  };
}

/**
 * Checks `host`, `interface` and `port`. The returned host may be a name, still to be looked up.
 */
export function checkBindAddress(options: BindOptions): BindAddress {
  const { host } = options;
  const port = checkInteger('port', options.port ?? 0, 0, 65535);
  if (host !== undefined && (typeof host !== 'string' || host === '')) {
    throw invalidParameter('host', 'an IP address or a host name', host);
  }
  if (options.interface === undefined) return { host, port };
  if (host === undefined) return { host: addressOfInterface(options.interface), port };
  throw new DatError('DAT_INVALID_PARAMETER', 'Give host or interface, not both');
}

function addressOfInterface(name: unknown): string {
  const [address] = typeof name === 'string' ? interfaceAddresses([name]) : [];
  if (address !== undefined) return address;
  const known = Object.keys(networkInterfaces()).join(', ');
  const message = `No interface called ${show(name)} has an address; choose from ${known}`;
  throw new DatError('DAT_INVALID_ADDRESS', message);
}

export function checkBacklogLimits(options: ListenOptions): BacklogLimits {
  const maxRequests = checkInteger('backlog', options.backlog ?? DEFAULT_BACKLOG, 1, MAX_BACKLOG);
  const { answerTimeout = DEFAULT_ANSWER_TIMEOUT_MS } = options;
  const isFinite =
    typeof answerTimeout === 'number' && answerTimeout > 0 && answerTimeout <= MAX_TIMEOUT;
  if (isFinite || answerTimeout === Infinity) return { maxRequests, answerTimeout };
  throw invalidParameter(
    'answerTimeout',
    `above 0 and up to ${MAX_TIMEOUT} ms, or Infinity`,
    answerTimeout,
  );
}
