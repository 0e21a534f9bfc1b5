/** Walks a subnet by directed route, breadth first. */
import { invalidParameter, readOptions } from '../support/arguments.js';
import { DatError } from '../support/errors.js';
import { describeTarget, MAX_LID, MAX_PORT, QUERY_OPTIONS } from './arguments.js';
import type { NodeInfo, SubnetPortInfo } from './attributes.js';
import { MadPort, type SubnetQueryOptions } from './port.js';
import { nodeError } from './transactions.js';
import { MAX_HOPS } from './wire.js';

export interface FabricPort extends Pick<
  SubnetPortInfo,
  'lid' | 'lmc' | 'state' | 'physicalState' | 'width' | 'speed' | 'mtu'
> {
  readonly number: number;
  /**
   * The port's GUID. On an adapter it is known only for the ports through which discovery reached
   * the node.
   */
  readonly guid?: string;
  /** The node at the other end of the cable, and its port. */
  readonly peer?: { readonly guid: string; readonly port: number };
}

export interface FabricNode extends Omit<NodeInfo, 'localPort' | 'portGuid'> {
  /** The NodeDescription text. It is untrusted: escape it before it reaches a terminal. */
  readonly description: string;
  /** A shortest directed route to the node. */
  readonly path: readonly number[];
  /** The node's ports, from port 1. Each port of a switch has the switch's LID and GUID. */
  readonly ports: readonly FabricPort[];
}

export interface Fabric {
  /** This node first, then the others by their distance. */
  readonly nodes: readonly FabricNode[];
  /**
   * A message for each query that failed, and each inconsistency. If there are any, `nodes` may be
   * incomplete.
   */
  readonly problems: readonly string[];
}

/** What the walk knows of one node. */
interface Visit {
  readonly info: NodeInfo;
  readonly path: readonly number[];
  /** Each port's GUID and link partner, as far as they are known, by port number. */
  readonly cables: Map<number, Pick<FabricPort, 'guid' | 'peer'>>;
  description: string;
  /** Each port's PortInfo, indexed by port number. */
  ports: (SubnetPortInfo | undefined)[];
}

/**
 * How many nodes are queried at once. Even if each has 255 ports, their requests fit in the local
 * port's queue (`MAX_WAITING` in transactions.ts).
 */
const BATCH = 8;

/** The error codes that end the walk. Any other is one node's fault, and goes into `problems`. */
const FATAL = ['DAT_ABORT', 'DAT_INVALID_HANDLE'];

/**
 * Finds every node that `port` can reach, and the cables between them, as `ibnetdiscover` does. It
 * needs no subnet manager.
 */
export function discoverFabric(port: MadPort, options: SubnetQueryOptions = {}): Promise<Fabric> {
  if (port instanceof MadPort) return port.watched(walk(port, options));
  return Promise.reject(invalidParameter('port', 'a MadPort', port));
}

async function walk(port: MadPort, options: SubnetQueryOptions): Promise<Fabric> {
  return new Walk(port, readOptions('a query', options, QUERY_OPTIONS)).run();
}

/** One run of `discoverFabric`, with the nodes that it has found so far. */
class Walk {
  private readonly queue: Visit[] = [];
  private readonly byGuid = new Map<string, Visit>();
  private readonly problems: string[] = [];

  constructor(
    private readonly port: MadPort,
    private readonly options: SubnetQueryOptions,
  ) {}

  async run(): Promise<Fabric> {
    const local = await this.port.nodeInfo({ path: [] }, this.options);
    this.add(local, []).cables.set(local.localPort, { guid: local.portGuid });
    for (let next = 0; next < this.queue.length;) {
      const batch = this.queue.slice(next, next + BATCH);
      next += batch.length;
      await Promise.all(batch.map((visit) => this.describe(visit)));
      const exits = batch.flatMap((from) => this.exitsOf(from).map((exit) => ({ from, exit })));
      const found = await Promise.all(
        exits.map(({ from, exit }) =>
          this.tolerate(this.port.nodeInfo({ path: [...from.path, exit] }, this.options)),
        ),
      );
      // Linked in request order, so that the result does not depend on which node answered first.
      found.forEach((info, index) => info && this.link(exits[index].from, exits[index].exit, info));
    }
    return { nodes: this.queue.map(toNode), problems: this.problems.sort() };
  }

  private add(info: NodeInfo, path: readonly number[]): Visit {
    const visit: Visit = { info, path, cables: new Map(), description: '', ports: [] };
    this.queue.push(visit);
    this.byGuid.set(info.guid, visit);
    return visit;
  }

  private async describe(visit: Visit): Promise<void> {
    const { path, info } = visit;
    const askPort = async (number: number): Promise<SubnetPortInfo | undefined> =>
      number === 0 && info.type !== 'switch'
        ? undefined
        : this.tolerate(this.port.portInfo({ path }, number, this.options));
    const [description, ports] = await Promise.all([
      this.tolerate(this.port.nodeDescription({ path }, this.options)),
      Promise.all(
        Array.from({ length: Math.min(info.portCount, MAX_PORT) + 1 }, (_, n) => askPort(n)),
      ),
    ]);
    visit.description = description ?? '';
    visit.ports = ports;
  }

  /**
   * Returns the ports of a node that lead to unexplored cables. Only a switch forwards a directed
   * route; an adapter can only start one, from the local port.
   */
  private exitsOf({ info, path, ports, cables }: Visit): number[] {
    const forwards = (number: number): boolean =>
      info.type === 'switch' ? number > 0 : path.length === 0 && number === info.localPort;
    const exits = [...ports.keys()].filter(
      (number) =>
        forwards(number) &&
        ports[number]?.physicalState === 'link-up' &&
        cables.get(number)?.peer === undefined,
    );
    if (exits.length === 0 || path.length < MAX_HOPS) return exits;
    this.problems.push(`What lies behind ${info.guid} is more than ${MAX_HOPS} hops away`);
    return [];
  }

  private link(from: Visit, exit: number, info: NodeInfo): void {
    const path = [...from.path, exit];
    const known = this.byGuid.get(info.guid);
    if (known !== undefined && !isSameNode(known, info, { guid: from.info.guid, port: exit })) {
      const both = `${describeTarget(known)} and ${describeTarget({ path })}`;
      this.problems.push(`The GUID ${info.guid} belongs to both ${both}`);
    } else if (known === undefined && this.queue.length >= MAX_LID) {
      throw nodeError('DAT_INSUFFICIENT_RESOURCES', `The subnet has over ${MAX_LID} nodes`);
    } else {
      const peer = { guid: info.guid, port: info.localPort };
      from.cables.set(exit, { ...from.cables.get(exit), peer });
      (known ?? this.add(info, path)).cables.set(info.localPort, {
        guid: info.portGuid,
        peer: { guid: from.info.guid, port: exit },
      });
    }
  }

  private async tolerate<T>(query: Promise<T>): Promise<T | undefined> {
    try {
      return await query;
    } catch (error) {
      if (!(error instanceof DatError) || FATAL.includes(error.code)) throw error;
      this.problems.push(error.message);
      return undefined;
    }
  }
}

/**
 * Returns whether `info` is the `known` node reached by a second route, and not another node with
 * the same GUID. It is another node if its type differs, or if the port that the query came in by
 * is, on `known`, down or cabled to something other than `from`.
 */
function isSameNode(known: Visit, info: NodeInfo, from: Required<FabricPort>['peer']): boolean {
  const peer = known.cables.get(info.localPort)?.peer ?? from;
  return (
    known.info.type === info.type &&
    known.ports[info.localPort]?.state !== 'down' &&
    peer.guid === from.guid &&
    peer.port === from.port
  );
}

function toNode({ info, description, path, ports, cables }: Visit): FabricNode {
  const isSwitch = info.type === 'switch';
  return {
    guid: info.guid,
    type: info.type,
    description,
    path,
    portCount: info.portCount,
    systemGuid: info.systemGuid,
    partitionCapacity: info.partitionCapacity,
    vendorId: info.vendorId,
    deviceId: info.deviceId,
    revision: info.revision,
    ports: ports.flatMap((port, number) => {
      if (port === undefined || number === 0) return [];
      const { lid = 0, lmc = 0 } = (isSwitch ? ports[0] : port) ?? {};
      const { state, physicalState, width, speed, mtu } = port;
      const identity = { ...(isSwitch && { guid: info.portGuid }), ...cables.get(number) };
      return { number, lid, lmc, state, physicalState, width, speed, mtu, ...identity };
    }),
  };
}
