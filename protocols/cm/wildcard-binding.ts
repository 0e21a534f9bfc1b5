/** One port, held or listened on: at one address, or at all that a wildcard stands for. */
import { Subscription } from 'rxjs';
import {
  type AdapterInfo,
  DatError,
  listAdapters,
  type SocketAddress,
  watchAdapters,
} from '../../dat/index.js';
import { Timer } from '../../runtime/timers.js';
import { warnOfSlowPath } from '../../support/slow-path.js';
import { holdAdapter } from './devices.js';
import type { ListenEvent } from './events.js';
import type { SharedAdapter } from './shared-adapter.js';
import { type Site, sitesOf, type Wildcard } from './sites.js';

export interface Claim {
  readonly local: SocketAddress;
  close(): void;
}

/** Takes a port at one address. It calls `onLoss` if the device takes that away again. */
export type Claimant = (
  shared: SharedAdapter,
  wanted: { readonly address: string | undefined; readonly port: number },
  onLoss: () => void,
) => Claim;

/** An address at which an id listens. */
export interface LocalSite {
  readonly adapter: string;
  readonly address: string;
}

export interface Binding extends Claim {
  readonly sites: readonly LocalSite[];
}

/** A port that is free at the first address may be taken at another. */
const FREE_PORT_TRIES = 16;
const FIRST_RETRY_MS = 1000;
const LAST_RETRY_MS = 30_000;

const keyOf = ({ adapter, devicePort, address }: Site): string =>
  `${adapter} ${devicePort} ${address}`;

const isClash = (error: unknown): boolean =>
  error instanceof DatError && error.code === 'DAT_CONN_QUAL_IN_USE';

/** A wildcard opens its adapters by name, so the default adapter's warning does not cover it. */
function warnIfOnlySoft(adapters: readonly AdapterInfo[]): void {
  const hardware = adapters.filter(({ transport }) => transport !== 'software');
  if (hardware.length === 0 || hardware.some(({ problem }) => problem === undefined)) return;
  const causes = hardware.map(({ name, problem = '' }) => `${name}: ${problem}`).join('; ');
  warnOfSlowPath('No RDMA device can be used, so a wildcard covers only the software one', causes);
}

/**
 * It takes each address by itself, not the kernel's wildcard, because a request must arrive at the
 * adapter whose endpoint will accept it.
 */
export class WildcardBinding implements Binding {
  readonly local: SocketAddress;
  private wanted: readonly Site[];
  private readonly claims = new Map<string, { site: Site; claim: Claim }>();
  /** They are held while a port is down too: only an open adapter lets its device be removed. */
  private readonly adapters = new Set<SharedAdapter>();
  private readonly watch = new Subscription();
  private report: ((event: ListenEvent) => void) | undefined = undefined;
  /** The sites whose failure has been reported. */
  private failing = new Set<string>();
  private retry: Timer | undefined = undefined;

  constructor(
    private readonly wildcard: Wildcard,
    port: number,
    private readonly claimant: Claimant,
  ) {
    const adapters = listAdapters();
    this.wanted = sitesOf(adapters, wildcard);
    if (wildcard.adapter === undefined) warnIfOnlySoft(adapters);
    try {
      const first = this.claimAll(port, port === 0 ? FREE_PORT_TRIES : 1);
      this.local = { address: wildcard.host ?? first.address, port: first.port };
    } catch (error) {
      this.close();
      throw error;
    }
  }

  get sites(): LocalSite[] {
    return [...this.claims.values()].map(({ site: { adapter, address } }) => ({
      adapter,
      address,
    }));
  }

  /** From now on it follows the devices and addresses that come and go. */
  follow(report: (event: ListenEvent) => void): void {
    this.report = report;
    const replan = (adapters: AdapterInfo[]): void => {
      this.wanted = sitesOf(adapters, this.wildcard);
      this.update(FIRST_RETRY_MS);
    };
    this.watch.add(watchAdapters().subscribe(replan));
  }

  close(): void {
    this.watch.unsubscribe();
    this.retry?.cancel();
    this.dropAll();
    for (const shared of this.adapters) shared.release();
    this.adapters.clear();
  }

  /** One address that cannot be had does not stop the others, unless someone else has the port. */
  private claimAll(port: number, tries: number): SocketAddress {
    let first: SocketAddress | undefined;
    let failure: unknown;
    for (const site of this.wanted) {
      try {
        const { local } = this.claim(site, first?.port ?? port);
        first ??= local;
      } catch (error) {
        failure ??= error;
        if (!isClash(error)) continue;
        if (tries === 1) throw error;
        this.dropAll();
        return this.claimAll(port, tries - 1);
      }
    }
    if (first !== undefined) return first;
    if (failure instanceof Error) throw failure;
    const { adapter = 'any adapter', portSpace } = this.wildcard;
    const message = `There is no address for the '${portSpace}' port space on ${adapter}`;
    throw new DatError('DAT_INVALID_ADDRESS', message);
  }

  private claim(site: Site, port: number): Claim {
    const shared = holdAdapter(site.adapter, site.devicePort);
    if (this.adapters.has(shared)) shared.release();
    this.adapters.add(shared);
    const claim = this.claimant(shared, { address: site.address, port }, () => {
      this.drop(site);
      this.retryAfter(FIRST_RETRY_MS);
    });
    this.claims.set(keyOf(site), { site, claim });
    return claim;
  }

  private update(patience: number): void {
    this.retry?.cancel();
    const keys = new Set(this.wanted.map(keyOf));
    for (const [key, { site }] of this.claims) if (!keys.has(key)) this.drop(site);
    for (const shared of this.adapters) {
      if (!shared.usable && this.adapters.delete(shared)) shared.release();
    }
    const missing = this.wanted.filter((site) => !this.claims.has(keyOf(site)));
    this.failing = new Set(missing.filter((site) => !this.start(site)).map(keyOf));
    if (this.failing.size > 0) this.retryAfter(patience);
  }

  private start(site: Site): boolean {
    const { adapter, address } = site;
    try {
      this.claim(site, this.local.port);
      this.report?.({ type: 'listen-started', adapter, address });
      return true;
    } catch (error) {
      const known = this.failing.has(keyOf(site));
      if (!known)
        this.report?.({ type: 'listen-error', adapter, address, error: error as DatError });
      return false;
    }
  }

  private retryAfter(wait: number): void {
    this.retry?.cancel();
    this.retry = Timer.after(wait, () => this.update(Math.min(2 * wait, LAST_RETRY_MS)));
  }

  private drop(site: Site): void {
    this.claims.get(keyOf(site))?.claim.close();
    this.claims.delete(keyOf(site));
    this.report?.({ type: 'listen-ended', adapter: site.adapter, address: site.address });
  }

  private dropAll(): void {
    for (const { claim } of this.claims.values()) claim.close();
    this.claims.clear();
  }
}
