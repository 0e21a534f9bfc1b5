/**
 * One process of the soak. It serves each kind of traffic, and visits the servers of others. A
 * visit is one client session: set-up, checked traffic and teardown.
 */
import { setMaxListeners } from 'node:events';
import { openAdapter } from 'udapl';
import { failIfStalled, isLoss } from './faults.js';
import * as channels from './traffic/channels.js';
import * as datagrams from './traffic/datagrams.js';
import * as endpoints from './traffic/endpoints.js';

const TRAFFIC = { endpoints, channels, datagrams };

const forEachKind = (valueOf) =>
  Object.fromEntries(Object.keys(TRAFFIC).map((kind) => [kind, valueOf(kind)]));

export class Participant {
  /** For each kind of traffic, what this process's own visits have done. */
  totals = forEachKind(() => ({ visits: 0, interrupted: 0, bytes: 0 }));
  servers = {};

  /** With `lossy`, a connection may fail although its peer is alive. */
  static async open({ adapter, address, lossy }) {
    const participant = new Participant();
    participant.adapter = openAdapter(adapter, { address });
    participant.lossy = lossy;
    for (const [kind, { serve }] of Object.entries(TRAFFIC)) {
      participant.servers[kind] = await serve(participant);
    }
    return participant;
  }

  get addresses() {
    return forEachKind((kind) => this.servers[kind].address);
  }

  /** Tells the servers of a new peer. `gone` resolves when that peer has died. */
  admit(addresses, gone) {
    for (const [kind, server] of Object.entries(this.servers)) {
      server.admit?.(addresses[kind], gone);
    }
  }

  /**
   * Visits a peer's servers again and again, until it is `gone`. `onVerified` is called once a
   * visit of each kind has succeeded.
   */
  async visit(addresses, gone, onVerified) {
    const stop = new AbortController();
    setMaxListeners(Infinity, stop.signal);
    gone.then(() => stop.abort());
    const unverified = new Set(Object.keys(TRAFFIC));
    const loops = Object.entries(TRAFFIC).map(async ([kind, { visit }]) => {
      const totals = this.totals[kind];
      const checked = (bytes) => (totals.bytes += bytes);
      while (!stop.signal.aborted) {
        totals.visits++;
        try {
          await failIfStalled(
            visit(this, addresses[kind], checked, stop.signal),
            `The ${kind} stalled`,
          );
          if (unverified.delete(kind) && unverified.size === 0) onVerified();
        } catch (error) {
          if (!isLoss(error)) throw error;
          totals.interrupted++;
          if (!this.lossy)
            await failIfStalled(gone, `The ${kind} failed while the peer was alive`, error);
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
