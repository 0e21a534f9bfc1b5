import { channel } from 'node:diagnostics_channel';
import { inspect, type InspectOptions } from 'node:util';
import { markPeerError } from '../../runtime/peer-errors.js';
import { invalidParameter, invalidState } from '../../support/arguments.js';
import { DatError } from '../../support/errors.js';
import { printState } from '../../support/print-state.js';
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

/** The kinds of an adapter's children, in closing order: each comes before those that it uses. */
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

/** The public properties that `util.inspect` shows, on the objects that have them. */
const PRINTED = [
  'name',
  'state',
  'link',
  'local',
  'remote',
  'peer',
  'length',
  'access',
  'isOpen',
  'context',
];

const nameOf = (kind: ResourceKind): string => kind.replaceAll('-', ' ');

/** The base of every DAT object: a `DAT_HANDLE`. */
export abstract class Resource implements Disposable {
  /** `dat_get_handle_type`. */
  readonly kind: ResourceKind;
  /** Any value of the application's: `dat_set_consumer_context`, `dat_get_consumer_context`. */
  context: unknown = undefined;
  private open = true;
  private isPublished = false;

  protected constructor(kind: ResourceKind) {
    this.kind = kind;
  }

  get isOpen(): boolean {
    return this.open;
  }

  /**
   * Releases the object, as its `dat_*_free` or `ibv_destroy_*` does. A second call does nothing.
   * It throws, and changes nothing, if another object still uses this one.
   */
  close(): void {
    if (!this.open) return;
    const user = this.usedBy();
    if (user !== undefined) {
      throw invalidState(`The ${nameOf(this.kind)} cannot be closed while it is used by ${user}`);
    }
    this.detach();
    this.open = false;
    this.release();
    if (this.isPublished && closed.hasSubscribers) closed.publish({ resource: this });
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** @internal */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const state = PRINTED.map((name): [string, unknown] => [name, Reflect.get(this, name)]);
    return printState(
      this,
      Object.fromEntries(
        state.filter(([, value]) => value !== undefined && typeof value !== 'function'),
      ),
      options,
    );
  }

  /** @internal */
  checkOpen(): void {
    if (this.open) return;
    const message = `The ${nameOf(this.kind)} is closed; make a new one`;
    const error = new DatError('DAT_INVALID_HANDLE', message);
    // Applications close an endpoint when its peer leaves. The handlers of its queued completions
    // may still post to it, so on an endpoint this error counts as one that the peer caused.
    throw this.kind === 'endpoint' ? markPeerError(error) : error;
  }

  /** @internal Publishes `udapl:open`. A constructor calls it last, once nothing can fail. */
  protected finishOpening(): void {
    this.isPublished = true;
    if (opened.hasSubscribers) opened.publish({ resource: this });
  }

  /**
   * @internal Returns what still uses the object and how to release it, as the end of the error
   * message of `close()`. Returns `undefined` if the object can close.
   */
  protected usedBy(): string | undefined {
    return undefined;
  }

  /**
   * @internal Frees the native resources. It is called by `close()`, and before that if the device
   * is lost, so it must be safe to call twice.
   */
  detach(): void {
    // Most objects hold no native resource.
  }

  /** @internal Frees what `detach` does not. It is called once, by `close()`. */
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
  protected override finishOpening(): void {
    this.adapter.children[this.kind].add(this);
    super.finishOpening();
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
