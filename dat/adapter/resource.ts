import { channel } from 'node:diagnostics_channel';
import { peerError } from '../../runtime/peer-errors.js';
import { invalidParameter, invalidState } from '../../support/arguments.js';
import { DatError } from '../../support/errors.js';
import type { InterfaceAdapter } from './interface-adapter.js';

export type ResourceKind =
  | 'interface-adapter'
  | 'service-point'
  | 'connection-request'
  | 'route'
  | 'endpoint'
  | 'datagram-endpoint'
  | 'address-handle'
  | 'remote-region'
  | 'shared-receive-queue'
  | 'local-region'
  | 'protection-zone'
  | 'event-dispatcher'
  | 'notification-object';

export type ChildKind = Exclude<ResourceKind, 'interface-adapter'>;

/** The objects of an adapter, in the order in which it closes them. */
export const CHILD_KINDS: readonly ChildKind[] = [
  'service-point',
  'connection-request',
  'route',
  'endpoint',
  'datagram-endpoint',
  'address-handle',
  'remote-region',
  'shared-receive-queue',
  'local-region',
  'protection-zone',
  'event-dispatcher',
  'notification-object',
];

const opened = channel('udapl:open');
const closed = channel('udapl:close');

const nameOf = (kind: ResourceKind): string => kind.replaceAll('-', ' ');

/** What every DAT object has. */
export abstract class Resource implements Disposable {
  /** DAT's handle type. */
  readonly kind: ResourceKind;
  /** Yours to use: DAT's consumer context. */
  context: unknown = undefined;
  private open = true;
  private announced = false;

  protected constructor(kind: ResourceKind) {
    this.kind = kind;
  }

  get isOpen(): boolean {
    return this.open;
  }

  /** Releases the object. A second call does nothing; a call that throws changes nothing. */
  close(): void {
    if (!this.open) return;
    const user = this.usedBy();
    if (user !== undefined) {
      throw invalidState(`The ${nameOf(this.kind)} cannot be closed while it is used by ${user}`);
    }
    this.detach();
    this.open = false;
    this.release();
    if (this.announced && closed.hasSubscribers) closed.publish({ resource: this });
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** @internal */
  checkOpen(): void {
    if (this.open) return;
    const message = `The ${nameOf(this.kind)} is closed; make a new one`;
    const error = new DatError('DAT_INVALID_HANDLE', message);
    // An endpoint is closed when its peer leaves, and its queued completions are delivered after that.
    throw this.kind === 'endpoint' ? peerError(error) : error;
  }

  /** @internal Called last in a constructor, once nothing can fail. */
  protected announce(): void {
    this.announced = true;
    if (opened.hasSubscribers) opened.publish({ resource: this });
  }

  /** @internal What keeps the object from closing, and what to do about it. */
  protected usedBy(): string | undefined {
    return undefined;
  }

  /** @internal Lets go of the device. It is called on closing, and before that if the device goes. */
  detach(): void {
    // Most objects hold nothing of the device's.
  }

  /** @internal Lets go of everything else. */
  protected abstract release(): void;
}

/** An object that belongs to an adapter, and is closed with it. */
export abstract class AdapterResource extends Resource {
  declare readonly kind: Exclude<ResourceKind, 'interface-adapter'>;
  readonly adapter: InterfaceAdapter;

  /** @internal */
  protected constructor(kind: ChildKind, adapter: InterfaceAdapter) {
    super(kind);
    adapter.checkUsable();
    this.adapter = adapter;
  }

  /** @internal */
  protected override announce(): void {
    this.adapter.children[this.kind].add(this);
    super.announce();
  }

  /** @internal */
  protected release(): void {
    this.adapter.children[this.kind].delete(this);
    this.adapter.closes$.next(this);
  }
}

/** Checks that an argument is an open object of the given kind, and of this adapter. */
export function checkResource<T extends AdapterResource>(
  name: string,
  value: T,
  kind: ChildKind,
  adapter: InterfaceAdapter,
): T {
  if (!(value instanceof AdapterResource) || value.kind !== kind) {
    throw invalidParameter(name, `${/^[ae]/.test(kind) ? 'an' : 'a'} ${nameOf(kind)}`, value);
  }
  value.checkOpen();
  if (value.adapter !== adapter) {
    throw new DatError('DAT_INVALID_PARAMETER', `${name} belongs to another interface adapter`);
  }
  return value;
}
