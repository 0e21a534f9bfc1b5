/** Runs the client's or the server's script of a case, in whichever thread or process it is in. */
import { inspect } from 'node:util';
import { type AdapterOptions, type InterfaceAdapter, openAdapter } from '../../dat/index.js';
import type { Case } from './case.js';
import { type OutOfBand, type Role, Side } from './side.js';

export interface AdapterChoice {
  readonly name: string | undefined;
  readonly options: AdapterOptions;
}

export class SideRunner implements OutOfBand {
  private readonly received: unknown[] = [];
  private waiter: { resolve(value: unknown): void; reject(error: Error): void } | undefined;
  private ia: InterfaceAdapter | undefined;
  private isStopped = false;

  constructor(readonly send: (value: unknown) => void) {}

  /** Resolves with a description of the failure, or with `undefined` if the script passed. */
  async run(test: Case, role: Role, adapter: AdapterChoice): Promise<string | undefined> {
    try {
      this.ia = openAdapter(adapter.name, adapter.options);
      const side = new Side(role, this.ia, this);
      await test[role]?.(side);
      // Closing sooner would disturb what the other side is still checking.
      if (test.server !== undefined && !test.serverDies) await side.barrier();
      side.closeAll();
      return undefined;
    } catch (error) {
      return `The ${role} failed: ${inspect(error, { depth: 1 })}`;
    }
  }

  /** Called with each value that the other side has sent out of band. */
  deliver(value: unknown): void {
    if (this.waiter === undefined) this.received.push(value);
    else this.waiter.resolve(value);
    this.waiter = undefined;
  }

  receive(): Promise<unknown> {
    if (this.received.length > 0) return Promise.resolve(this.received.shift());
    return new Promise((resolve, reject) => {
      this.waiter = { resolve, reject };
      if (this.isStopped) this.stop();
    });
  }

  /** Closes the adapter, which fails whatever the script is waiting for. */
  stop(): void {
    this.isStopped = true;
    this.waiter?.reject(new Error('It was stopped while it waited for the other end'));
    this.waiter = undefined;
    this.ia?.close();
  }
}
