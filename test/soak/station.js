/** One process's part: it serves every kind of traffic, and visits the servers of others. */
import { setMaxListeners } from 'node:events';
import { openAdapter } from 'udapl';
import { inTime, isLoss } from './faults.js';
import * as channels from './traffic/channels.js';
import * as datagrams from './traffic/datagrams.js';
import * as endpoints from './traffic/endpoints.js';

const TRAFFIC = { endpoints, channels, datagrams };

const forEachKind = (valueOf) =>
  Object.fromEntries(Object.keys(TRAFFIC).map((kind) => [kind, valueOf(kind)]));

export class Station {
  /** For each kind of traffic, what this process's own visits have done. */
  totals = forEachKind(() => ({ visits: 0, interrupted: 0, bytes: 0 }));
  servers = {};

  /** With `lossy`, a connection may fail although its peer is alive. */
  static async open({ adapter, address, lossy }) {
    const station = new Station();
    station.adapter = openAdapter(adapter, { address });
    station.lossy = lossy;
    for (const [kind, { serve }] of Object.entries(TRAFFIC)) {
      station.servers[kind] = await serve(station);
    }
    return station;
  }

  get addresses() {
    return forEachKind((kind) => this.servers[kind].address);
  }

  admit(addresses, gone) {
    for (const [kind, server] of Object.entries(this.servers)) {
      server.admit?.(addresses[kind], gone);
    }
  }

  /**
   * Visits a peer's servers again and again, until it is `gone`. `onProved` is called once a visit
   * of each kind has ended well.
   */
  async visit(addresses, gone, onProved) {
    const stop = new AbortController();
    setMaxListeners(Infinity, stop.signal);
    gone.then(() => stop.abort());
    const unproved = new Set(Object.keys(TRAFFIC));
    const loops = Object.entries(TRAFFIC).map(async ([kind, { visit }]) => {
      const totals = this.totals[kind];
      const checked = (bytes) => (totals.bytes += bytes);
      while (!stop.signal.aborted) {
        totals.visits++;
        try {
          await inTime(visit(this, addresses[kind], checked, stop.signal), `The ${kind} stalled`);
          if (unproved.delete(kind) && unproved.size === 0) onProved();
        } catch (error) {
          if (!isLoss(error)) throw error;
          totals.interrupted++;
          if (!this.lossy) await inTime(gone, `The ${kind} failed while the peer was alive`, error);
        }
      }
    });
    await Promise.all(loops);
  }

  close() {
    for (const server of Object.values(this.servers)) server.close();
    this.adapter.close();
  }
}
