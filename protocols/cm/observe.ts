/**
 * News of DAT objects, taken from the diagnostics channels. An id must follow its endpoint and its
 * adapter, but a subscription to their streams would keep the process alive for as long as it did.
 */
import { subscribe } from 'node:diagnostics_channel';
import type { AsyncEvent, Endpoint, InterfaceAdapter, Resource } from '../../dat/index.js';
import { nextMicrotask } from '../../runtime/timers.js';

export type News = AsyncEvent | { readonly type: 'state-changed' | 'closed' };

const observers = new WeakMap<Resource, Set<(news: News) => void>>();
const tidiers = new WeakMap<InterfaceAdapter, () => void>();
let listening = false;

function tell(subject: Resource, news: News): void {
  for (const observer of observers.get(subject) ?? []) observer(news);
}

function listen(): void {
  listening = true;
  subscribe('udapl:state', (message) => {
    tell((message as { endpoint: Endpoint }).endpoint, { type: 'state-changed' });
  });
  subscribe('udapl:async-event', (message) => {
    const { adapter, event } = message as { adapter: InterfaceAdapter; event: AsyncEvent };
    tell('endpoint' in event ? event.endpoint : adapter, event);
  });
  subscribe('udapl:close', (message) => {
    const { resource } = message as { resource: Resource & { adapter?: InterfaceAdapter } };
    const { adapter } = resource;
    const tidy = adapter && tidiers.get(adapter);
    if (tidy) nextMicrotask(tidy);
    if (observers.has(resource)) nextMicrotask(() => tell(resource, { type: 'closed' }));
  });
}

/** Calls `observer` from a microtask after each change, until the result is called. */
export function observe(subject: Resource, observer: (news: News) => void): () => void {
  if (!listening) listen();
  const all = observers.get(subject) ?? new Set();
  observers.set(subject, all.add(observer));
  return () => void all.delete(observer);
}

/** Calls `tidy` after each closing of one of the adapter's objects. With none, it stops that. */
export function afterEachClose(adapter: InterfaceAdapter, tidy: (() => void) | undefined): void {
  if (tidy === undefined) tidiers.delete(adapter);
  else tidiers.set(adapter, tidy);
}

export const isDeviceLoss = ({ type }: News): boolean =>
  type === 'device-removed' || type === 'device-failed';
