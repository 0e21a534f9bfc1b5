/** Runs one end of a case, wherever that end lives. */
import { inspect } from 'node:util';
import { type AdapterOptions, type InterfaceAdapter, openAdapter } from '../../dat/index.js';
import type { Case } from './case.js';
import { type Line, type Role, Side } from './side.js';

export interface AdapterChoice {
  readonly name: string | undefined;
  readonly options: AdapterOptions;
}

export class End implements Line {
  private readonly unheard: unknown[] = [];
  private hearer: { resolve(value: unknown): void; reject(error: Error): void } | undefined;
  private ia: InterfaceAdapter | undefined;
  private stopped = false;

  constructor(readonly tell: (value: unknown) => void) {}

  /** Resolves with what went wrong, as text, if anything did. */
  async run(test: Case, role: Role, adapter: AdapterChoice): Promise<string | undefined> {
    try {
      this.ia = openAdapter(adapter.name, adapter.options);
      const side = new Side(role, this.ia, this);
      await test[role]?.(side);
      // Closing sooner would disturb what the other end is still checking.
      if (test.server !== undefined && !test.serverDies) await side.meet();
      side.closeAll();
      return undefined;
    } catch (error) {
      return `The ${role} failed: ${inspect(error, { depth: 1 })}`;
    }
  }

  /** Takes a value that the other end has told. */
  deliver(value: unknown): void {
    if (this.hearer === undefined) this.unheard.push(value);
    else this.hearer.resolve(value);
    this.hearer = undefined;
  }

  hear(): Promise<unknown> {
    if (this.unheard.length > 0) return Promise.resolve(this.unheard.shift());
    return new Promise((resolve, reject) => {
      this.hearer = { resolve, reject };
      if (this.stopped) this.stop();
    });
  }

  /** Releases the adapter, and so fails whatever the script is waiting for. */
  stop(): void {
    this.stopped = true;
    this.hearer?.reject(new Error('It was stopped while it waited for the other end'));
    this.hearer = undefined;
    this.ia?.close();
  }
}
