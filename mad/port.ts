/** The queries and raw requests that can be sent through a local port. */
import { inspect, type InspectOptions } from 'node:util';
import { Umad } from '../ffi/rdma/umad.js';
import { markPeerError, WatchedPromise } from '../runtime/peer-errors.js';
import { checkBoolean, checkInteger, invalidParameter, readOptions } from '../support/arguments.js';
import { DatError, toDatError } from '../support/errors.js';
import { printState } from '../support/print-state.js';
import type { PortAgents } from './agents.js';
import {
  checkClass,
  checkData,
  checkMethod,
  checkTarget,
  checkWait,
  describeTarget,
  hasPath,
  type LidTarget,
  type MadTarget,
  type MadWaitOptions,
  MAX_PORT,
  type PathTarget,
  QUERY_OPTIONS,
  readFields,
  readTarget,
  WAIT_OPTIONS,
} from './arguments.js';
import {
  decodeExtendedPortCounters,
  decodeNodeDescription,
  decodeNodeInfo,
  decodePortCounters,
  decodePortInfo,
  type ExtendedPortCounters,
  type NodeInfo,
  type PortCounters,
  type PortState,
  type SubnetPortInfo,
} from './attributes.js';
import type { Address, LocalPortInfo } from './driver.js';
import { nodeError } from './transactions.js';
import {
  ATTRIBUTE_OFFSET,
  DATA_SIZE,
  encodeMad,
  hex,
  isSubnetClass,
  type Mad,
  PERMISSIVE_LID,
  replyMethodOf,
  viewOf,
} from './wire.js';

/** A request to send. See `Mad` for the fields. */
export interface MadRequest {
  readonly managementClass: number;
  /** The class version; 1 by default. */
  readonly classVersion?: number;
  /** The method; by default Get, or for `send()` Send. */
  readonly method?: number;
  readonly attribute: number;
  readonly modifier?: number;
  /** Up to 232 bytes, to follow the common header; the rest is zero. */
  readonly data?: ArrayBufferView;
}

export interface SubnetQueryOptions extends MadWaitOptions {
  /** The M_Key, on a subnet whose manager has set one. */
  readonly managementKey?: bigint;
}

export interface CounterOptions extends MadWaitOptions {
  /** Sets the counters to zero after reading them. */
  readonly reset?: boolean;
}

interface Attribute<T> {
  readonly name: string;
  readonly id: number;
  decode(view: DataView): T;
}

const attribute = <T>(name: string, id: number, decode: (view: DataView) => T): Attribute<T> => ({
  name,
  id,
  decode,
});

const NODE_INFO = attribute('NodeInfo', Umad.UMAD_SM_ATTR_NODE_INFO, decodeNodeInfo);
const NODE_DESC = attribute('NodeDescription', Umad.UMAD_SM_ATTR_NODE_DESC, decodeNodeDescription);
const PORT_INFO = attribute('PortInfo', Umad.UMAD_SM_ATTR_PORT_INFO, decodePortInfo);
const COUNTERS = attribute('PortCounters', 0x12, decodePortCounters);
const EXTENDED_COUNTERS = attribute('PortCountersExtended', 0x1d, decodeExtendedPortCounters);

const REQUEST_KEYS = [
  'managementClass',
  'classVersion',
  'method',
  'attribute',
  'modifier',
  'data',
] as const;

/**
 * A local port, through which queries are sent. Its fields are a snapshot from when the device was
 * opened.
 */
export class MadPort implements LocalPortInfo {
  readonly number: number;
  readonly guid: string;
  readonly lid: number;
  readonly state: PortState;
  readonly subnetManagement: boolean;

  /** @internal */
  constructor(private readonly agents: PortAgents) {
    const { info } = agents;
    this.number = info.number;
    this.guid = info.guid;
    this.lid = info.lid;
    this.state = info.state;
    this.subnetManagement = info.subnetManagement;
  }

  /** Gets the NodeInfo attribute, as `smpquery nodeinfo` does. */
  nodeInfo(target: LidTarget | PathTarget, options?: SubnetQueryOptions): Promise<NodeInfo> {
    return this.watched(this.querySubnet(NODE_INFO, target, 0, options));
  }

  /**
   * Gets the NodeDescription attribute, as `smpquery nodedesc` does. The text is untrusted: escape
   * it before it reaches a terminal.
   */
  nodeDescription(target: LidTarget | PathTarget, options?: SubnetQueryOptions): Promise<string> {
    return this.watched(this.querySubnet(NODE_DESC, target, 0, options));
  }

  /**
   * Gets the PortInfo attribute, as `smpquery portinfo` does. Port 0 is a switch's management port;
   * on an adapter it means the port that the query comes in through.
   */
  portInfo(
    target: LidTarget | PathTarget,
    port = 0,
    options?: SubnetQueryOptions,
  ): Promise<SubnetPortInfo> {
    return this.watched(this.querySubnet(PORT_INFO, target, port, options));
  }

  /**
   * Gets the PortCounters attribute, as `perfquery` does. Performance MADs are routed only by LID,
   * so a `path` target is first asked for its LID.
   */
  portCounters(
    target: LidTarget | PathTarget,
    port: number,
    options?: CounterOptions,
  ): Promise<PortCounters> {
    return this.watched(this.queryCounters(COUNTERS, target, port, options));
  }

  /**
   * Gets the 64-bit traffic counters, as `perfquery -x` does. On a busy link the 32-bit ones
   * saturate within seconds.
   */
  extendedPortCounters(
    target: LidTarget | PathTarget,
    port: number,
    options?: CounterOptions,
  ): Promise<ExtendedPortCounters> {
    return this.watched(this.queryCounters(EXTENDED_COUNTERS, target, port, options));
  }

  /**
   * Sends any request, and resolves with its reply, whatever its `status`: `umad_send`,
   * `umad_recv`.
   */
  request(target: MadTarget, request: MadRequest, options?: MadWaitOptions): Promise<Mad> {
    return this.watched(this.sendRequest(target, request, options));
  }

  /** Sends a datagram once and awaits no reply: `umad_send`. The method is Send by default. */
  send(target: MadTarget, request: MadRequest): void {
    const mad = checkRequest(request, Umad.UMAD_METHOD_SEND);
    const to = checkTarget(readTarget(target), mad.managementClass);
    try {
      this.transmitter(to, mad, 0)(this.agents.transactions.nextId());
    } catch (error) {
      throw toDatError(`send to ${describeTarget(to)}`, error);
    }
  }

  /**
   * Wraps a public call's promise, so that an error caused by a remote node or by a close is never
   * an unhandled rejection.
   * @internal
   */
  watched<T>(work: Promise<T>): Promise<T> {
    return WatchedPromise.create((resolve, reject) => {
      work.then(resolve, (error: unknown) => {
        reject(this.agents.closed && error instanceof DatError ? markPeerError(error) : error);
      });
    });
  }

  /** @internal */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const { number, guid, lid, state, subnetManagement } = this;
    return printState(this, { number, guid, lid, state, subnetManagement }, options);
  }

  private async sendRequest(
    target: MadTarget,
    request: MadRequest,
    options: MadWaitOptions = {},
  ): Promise<Mad> {
    options = readOptions('request', options, WAIT_OPTIONS);
    target = readTarget(target);
    const mad = checkRequest(request);
    if (replyMethodOf(mad.method) === undefined) {
      throw new DatError('DAT_INVALID_PARAMETER', 'The method Send has no reply; use send()');
    }
    return this.transact(`attribute ${hex(mad.attribute, 4)}`, target, mad, options);
  }

  private async querySubnet<T>(
    wanted: Attribute<T>,
    target: MadTarget,
    port: number,
    options: SubnetQueryOptions = {},
  ): Promise<T> {
    options = readOptions('a query', options, QUERY_OPTIONS);
    target = readTarget(target);
    const { managementKey: key = 0n } = options;
    if (typeof key !== 'bigint' || key !== BigInt.asUintN(64, key)) {
      throw invalidParameter('managementKey', 'a bigint of 64 bits', key);
    }
    const data = new DataView(new ArrayBuffer(8));
    data.setBigUint64(0, key);
    const managementClass = hasPath(target)
      ? Umad.UMAD_CLASS_SUBN_DIRECTED_ROUTE
      : Umad.UMAD_CLASS_SUBN_LID_ROUTED;
    const modifier = checkInteger('port', port, 0, MAX_PORT);
    return this.query(wanted, target, { managementClass, modifier, data }, options);
  }

  private async queryCounters<T>(
    wanted: Attribute<T>,
    target: MadTarget,
    port: number,
    options: CounterOptions = {},
  ): Promise<T> {
    options = readOptions('a query', options, [...WAIT_OPTIONS, 'reset']);
    target = readTarget(target);
    const { reset = false, ...wait } = options;
    checkBoolean('reset', reset);
    const data = new Uint8Array(DATA_SIZE);
    const fields = viewOf(data.subarray(ATTRIBUTE_OFFSET));
    fields.setUint8(1, checkInteger('port', port, 0, MAX_PORT));
    const to = hasPath(target) ? await this.lidOf(target, wait) : target;
    const request = { managementClass: Umad.UMAD_CLASS_PERF_MGMT, data };
    const counters = await this.query(wanted, to, request, wait);
    if (reset) {
      // CounterSelect, and for PortCounters CounterSelect2, have a bit for each counter.
      fields.setUint16(2, wanted === COUNTERS ? 0xffff : 0xff);
      if (wanted === COUNTERS) fields.setUint8(18, 1);
      await this.query(wanted, to, { ...request, method: Umad.UMAD_METHOD_SET }, wait);
    }
    return counters;
  }

  private async lidOf(target: PathTarget, wait: MadWaitOptions): Promise<LidTarget> {
    const { lid } = await this.portInfo(target, 0, wait);
    if (lid !== 0) return { lid };
    const message = `There are no counters for ${describeTarget(target)} until it has a LID`;
    throw nodeError('DAT_INVALID_STATE', `${message}; run a subnet manager, such as opensm`);
  }

  private async query<T>(
    wanted: Attribute<T>,
    target: MadTarget,
    request: Omit<MadRequest, 'attribute'>,
    wait: MadWaitOptions,
  ): Promise<T> {
    const mad = checkRequest({ ...request, attribute: wanted.id });
    const reply = await this.transact(wanted.name, target, mad, wait);
    if (reply.status === 0 && reply.attribute === wanted.id) {
      return wanted.decode(viewOf(reply.data.subarray(ATTRIBUTE_OFFSET)));
    }
    throw statusError(`ask ${describeTarget(target)} for ${wanted.name}`, reply);
  }

  private transact(what: string, target: MadTarget, mad: Mad, wait: MadWaitOptions): Promise<Mad> {
    const { managementClass } = mad;
    const to = checkTarget(target, managementClass);
    const limits = checkWait(wait);
    return this.agents.transactions.start({
      ...limits,
      action: `ask ${describeTarget(to)} for ${what}`,
      managementClass,
      transmit: this.transmitter(to, mad, limits.timeout),
    });
  }

  private transmitter(to: MadTarget, mad: Mad, timeout: number): (id: number) => void {
    const send = this.agents.sender(mad.managementClass, mad.classVersion);
    const queuePair = isSubnetClass(mad.managementClass) ? 0 : 1;
    const path = hasPath(to) ? to.path : undefined;
    const address: Address = hasPath(to)
      ? { lid: PERMISSIVE_LID, queuePair }
      : { lid: 0, ...to, queuePair };
    return (id) => send(address, encodeMad({ ...mad, transactionId: BigInt(id) }, path), timeout);
  }
}

function checkRequest(request: MadRequest, usualMethod: number = Umad.UMAD_METHOD_GET): Mad {
  request = readFields('the request', request, REQUEST_KEYS);
  const { classVersion = 1, method = usualMethod, modifier = 0 } = request;
  return {
    managementClass: checkClass(request.managementClass),
    classVersion: checkInteger('classVersion', classVersion, 0, 0xff),
    method: checkMethod(method),
    status: 0,
    transactionId: 0n,
    attribute: checkInteger('attribute', request.attribute, 0, 0xffff),
    modifier: checkInteger('modifier', modifier, 0, 0xffffffff),
    data: checkData(request.data),
  };
}

const STATUS_ERRORS: Partial<Record<number, [DatError['code'], string]>> = {
  [Umad.UMAD_STATUS_BUSY]: ['DAT_INSUFFICIENT_RESOURCES', 'it is busy'],
  [Umad.UMAD_STATUS_REDIRECT]: ['DAT_MODEL_NOT_SUPPORTED', 'it redirects this class elsewhere'],
  [Umad.UMAD_STATUS_BAD_VERSION]: ['DAT_MODEL_NOT_SUPPORTED', 'it lacks this class or version'],
  [Umad.UMAD_STATUS_METHOD_NOT_SUPPORTED]: ['DAT_MODEL_NOT_SUPPORTED', 'it lacks this method'],
  [Umad.UMAD_STATUS_ATTR_NOT_SUPPORTED]: ['DAT_MODEL_NOT_SUPPORTED', 'it lacks this attribute'],
  [Umad.UMAD_STATUS_INVALID_ATTR_VALUE]: ['DAT_INVALID_PARAMETER', 'it has no such port'],
};

function statusError(action: string, { status, attribute }: Mad): DatError {
  if (status === 0) {
    const message = `Could not ${action}: it replied with attribute ${hex(attribute, 4)}`;
    return nodeError('DAT_DTO_ERR_BAD_RESPONSE', message);
  }
  const [code, why] = STATUS_ERRORS[status] ?? ['DAT_DTO_ERR_REMOTE_RESPONDER', 'it refused'];
  return nodeError(code, `Could not ${action}: ${why} (status ${hex(status, 4)})`);
}
