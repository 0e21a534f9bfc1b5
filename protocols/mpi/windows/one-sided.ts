/** The connections behind windows. They are apart from the channels, whose zones are their own. */
import { randomBytes, timingSafeEqual } from 'node:crypto';
import type {
  ConnectionRequest,
  DatError,
  Endpoint,
  ProtectionZone,
  ServicePoint,
} from '../../../dat/index.js';
import { MAX_BACKLOG } from '../../../support/connection-options.js';
import { rejectionAsFull } from '../../../support/server-full.js';
import type { Job } from '../job.js';
import { type Door, Lane } from './lane.js';

const TICKET_SIZE = 16;

export class OneSided {
  /** How many are open. */
  windows = 0;
  private opened: { zone: ProtectionZone; point: ServicePoint; ticket: Buffer } | undefined;
  private readonly lanes = new Map<number, Lane>();
  private readonly served = new Set<Endpoint>();

  constructor(private readonly job: Job) {}

  get zone(): ProtectionZone {
    return this.open().zone;
  }

  /** It is told only to other ranks, so only they can connect. */
  get door(): Door {
    const { point, ticket } = this.open();
    return { host: point.address, port: point.port, ticket };
  }

  /** The way to a rank of the world, this one included. The first call starts to connect. */
  laneTo(rank: number, door: Door): Lane {
    let lane = this.lanes.get(rank);
    if (lane === undefined) {
      lane = new Lane(this.zone, rank, door, (error) => this.job.unreachable({ rank }, error));
      this.lanes.set(rank, lane);
    }
    return lane;
  }

  /** Resolves when the operations that have been called have ended. */
  async idle(): Promise<void> {
    await Promise.all([...this.lanes.values()].map((lane) => lane.idle()));
  }

  close(error: DatError): void {
    this.opened?.point.close();
    for (const lane of this.lanes.values()) lane.close(error);
    for (const endpoint of this.served) endpoint.close();
  }

  private open(): NonNullable<OneSided['opened']> {
    if (this.opened !== undefined) return this.opened;
    const { adapter, size } = this.job;
    const point = adapter.listen({ backlog: Math.min(2 * size + 128, MAX_BACKLOG) });
    point.requests$.subscribe((request) => this.answer(request));
    const zone = adapter.createProtectionZone();
    return (this.opened = { zone, point, ticket: randomBytes(TICKET_SIZE) });
  }

  private answer(request: ConnectionRequest): void {
    const { zone, ticket } = this.open();
    const shown = request.privateData.subarray(0, TICKET_SIZE);
    if (shown.length < TICKET_SIZE || !timingSafeEqual(shown, ticket)) {
      request.reject();
      return;
    }
    let endpoint: Endpoint;
    try {
      endpoint = zone.createEndpoint({ maxRequests: 1, maxReceives: 1 });
    } catch {
      request.reject({ privateData: rejectionAsFull('resources') });
      return;
    }
    this.served.add(endpoint);
    // The other rank tries again, on another endpoint.
    request.accept(endpoint, { timeout: Infinity }).catch(() => {
      this.served.delete(endpoint);
      endpoint.close();
    });
  }
}
