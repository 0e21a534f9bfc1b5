import { toDatError } from '../../support/errors.js';
import type { SocketAddress } from '../attributes.js';
import type { IncomingConnection, Listener, ListenOptions } from '../contract.js';
import type { SoftDevice } from './device.js';
import type { LinkRequest } from './link.js';

export interface SoftRequest extends IncomingConnection {
  /**
   * Removes the request from the device's pending set, and returns the link's request to accept or
   * reject.
   */
  take(): LinkRequest;
}

/** Listens at one address and port on every link. The DAT layer enforces the backlog. */
export class SoftListener implements Listener {
  readonly local: SocketAddress;
  private readonly listeners: Listener[] = [];

  constructor(
    private readonly device: SoftDevice,
    options: ListenOptions,
    private readonly onRequest: (request: SoftRequest) => void,
  ) {
    this.local = { address: options.address ?? device.attributes.address, port: options.port };
    const { reusePort = false } = options;
    try {
      // TCP, the last link, listens first: binding its socket chooses a free port for the others.
      for (const link of device.links.toReversed()) {
        const listener = link.listen(this.local, reusePort, (request) => this.report(request));
        this.listeners.push(listener);
        this.local = listener.local;
      }
    } catch (error) {
      this.close();
      throw toDatError(`listen on port ${options.port} of ${this.local.address}`, error);
    }
    device.listeners.add(this);
  }

  close(): void {
    for (const listener of this.listeners.splice(0)) listener.close();
    this.device.listeners.delete(this);
  }

  private report(request: LinkRequest): void {
    const { outage, requests } = this.device;
    if (outage !== undefined) {
      request.drop();
      return;
    }
    const take = (): LinkRequest => {
      requests.delete(request);
      return request;
    };
    requests.add(request);
    const { local, remote, privateData, readDepths, hasMessageRing } = request;
    this.onRequest({
      local,
      remote,
      privateData,
      readDepths,
      hasMessageRing,
      take,
      reject: (data) => take().reject(data),
    });
  }
}
