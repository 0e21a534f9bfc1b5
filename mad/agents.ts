/**
 * One open umad port and its agents. It passes replies to `Transactions`, and requests to services.
 */
import { Umad } from '../ffi/rdma/umad.js';
import { markPeerError } from '../runtime/peer-errors.js';
import { DatError, toDatError } from '../support/errors.js';
import { SystemError } from '../support/system-error.js';
import type { Address, Driver, DriverPort, LocalPortInfo, Packet } from './driver.js';
import { Transactions } from './transactions.js';
import { decodeMad, hex, isReply, isSubnetClass, type Mad } from './wire.js';

/** The class and the methods that an agent registers for. With no methods it gets only replies. */
export interface AgentFilter {
  readonly managementClass: number;
  readonly classVersion: number;
  readonly methods: readonly number[];
}

export type SendReply = (bytes: Uint8Array) => void;
export type RequestListener = (request: Mad, packet: Packet, reply: SendReply) => void;

interface Agent extends AgentFilter {
  readonly id: number;
  readonly listener?: RequestListener;
}

const SUBNET_CLASSES = [Umad.UMAD_CLASS_SUBN_LID_ROUTED, Umad.UMAD_CLASS_SUBN_DIRECTED_ROUTE];

/** An open umad port, with the agents that are registered on it and its outgoing requests. */
export class PortAgents {
  readonly name: string;
  readonly transactions = new Transactions();
  closed = false;
  private readonly port: DriverPort;
  /** The registered agents, oldest first. */
  private agents: Agent[] = [];

  /**
   * Opens the port, and registers an agent for the performance class and, if the port has subnet
   * management, for the two subnet classes. If this throws, nothing stays open.
   */
  constructor(
    driver: Driver,
    device: string,
    readonly info: LocalPortInfo,
    failed: (error: unknown) => void,
  ) {
    this.name = `${device} port ${info.number}`;
    this.port = driver.open(device, info.number, { received: (p) => this.received(p), failed });
    try {
      const classes = [...(info.subnetManagement ? SUBNET_CLASSES : []), Umad.UMAD_CLASS_PERF_MGMT];
      for (const managementClass of classes) this.sender(managementClass, 1);
    } catch (error) {
      this.close();
      throw error;
    }
  }

  /**
   * Returns a function that sends requests of a class. The class's agent is registered on first
   * use.
   */
  sender(
    managementClass: number,
    classVersion: number,
  ): (to: Address, bytes: Uint8Array, timeout: number) => void {
    const filter = { managementClass, classVersion, methods: [] };
    const { id } =
      this.agents.find((agent) => agent.listener === undefined && sameClass(agent, filter)) ??
      this.register(filter);
    return (to, bytes, timeout) => this.send(id, to, bytes, timeout);
  }

  /** Registers an agent that receives requests. Returns a function that unregisters it. */
  serve(filter: AgentFilter, listener: RequestListener): () => void {
    if (filter.methods.some((method) => this.serverOf(filter, method) !== undefined)) {
      throw this.inUse(filter);
    }
    const agent = this.register(filter, listener);
    return () => this.unregister(agent);
  }

  /**
   * Fails the outstanding requests, unregisters the agents and closes the port. `cause` is the
   * error, if the port is closing because it failed.
   */
  close(cause?: unknown): void {
    if (this.closed) return;
    this.closed = true;
    const why = `${this.name} ${cause === undefined ? 'was closed' : 'has gone'}`;
    this.transactions.failAll(
      (action) => new DatError('DAT_ABORT', `Could not ${action}: ${why}`, { cause }),
    );
    for (const agent of this.agents.toReversed()) this.unregister(agent);
    this.port.close();
  }

  /** Throws if the port is closed, since its descriptor may have been reused for another file. */
  private checkOpen(): void {
    // Marked as a peer error: removing the device closes the port without the application's doing.
    if (this.closed)
      throw markPeerError(new DatError('DAT_INVALID_HANDLE', `${this.name} is closed`));
  }

  private send(agent: number, to: Address, bytes: Uint8Array, timeout: number): void {
    this.checkOpen();
    this.port.send(agent, to, bytes, timeout);
  }

  private register(filter: AgentFilter, listener?: RequestListener): Agent {
    const { managementClass, classVersion, methods } = filter;
    this.checkOpen();
    try {
      const id = this.port.register(managementClass, classVersion, methods);
      const agent = { ...filter, id, listener };
      this.agents.push(agent);
      return agent;
    } catch (cause) {
      if (isSubnetClass(managementClass) && !this.info.subnetManagement) {
        const message = `${this.name} has no subnet management, which takes a physical InfiniBand port`;
        throw new DatError('DAT_MODEL_NOT_SUPPORTED', message, { cause });
      }
      const taken = methods.length > 0 && cause instanceof SystemError && cause.code === 'EINVAL';
      if (taken) throw this.inUse(filter, cause);
      throw toDatError(`register for class ${hex(managementClass, 2)} on ${this.name}`, cause);
    }
  }

  private inUse({ managementClass }: AgentFilter, cause?: unknown): DatError {
    const what = `one of these methods of class ${hex(managementClass, 2)}`;
    const message = `On ${this.name} another agent serves ${what} already`;
    return new DatError('DAT_CONN_QUAL_IN_USE', message, { cause });
  }

  private unregister(agent: Agent): void {
    if (!this.agents.includes(agent)) return;
    this.agents = this.agents.filter((other) => other !== agent);
    this.port.unregister(agent.id);
  }

  private serverOf(kind: Omit<AgentFilter, 'methods'>, method: number): Agent | undefined {
    return this.agents.find((agent) => sameClass(agent, kind) && agent.methods.includes(method));
  }

  private received(packet: Packet): void {
    const mad = decodeMad(packet.bytes);
    if (mad === undefined) return;
    if (packet.timedOut) this.transactions.onSendTimeout(mad);
    else if (isReply(mad.method)) this.transactions.onReply(mad);
    else {
      const agent = this.serverOf(mad, mad.method);
      agent?.listener?.(mad, packet, (bytes) => this.send(agent.id, packet.from, bytes, 0));
    }
  }
}

function sameClass(a: Omit<AgentFilter, 'methods'>, b: Omit<AgentFilter, 'methods'>): boolean {
  return a.managementClass === b.managementClass && a.classVersion === b.classVersion;
}
