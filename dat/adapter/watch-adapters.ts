import { Observable } from 'rxjs';
import { checkPlatform } from '../../ffi/native.js';
import type { AdapterInfo } from '../../provider/attributes.js';
import { watchProviders } from '../../provider/registry.js';
import { LoopRef } from '../../runtime/loop-ref.js';
import { inSubscriberContext } from '../../runtime/streams.js';
import { listAdapters } from './open-adapter.js';

/**
 * Emits the result of `listAdapters()` at once, and again whenever a device, a port or an address
 * may have come or gone. Two lists in a row can be equal, as when a device has been deleted and
 * added again. A subscriber keeps the process alive.
 */
export function watchAdapters(): Observable<AdapterInfo[]> {
  return new Observable<AdapterInfo[]>((subscriber) => {
    checkPlatform();
    const report = (): void => subscriber.next(listAdapters());
    subscriber.add(new LoopRef().holdForSubscriber());
    subscriber.add(watchProviders(report));
    report();
  }).pipe(inSubscriberContext);
}
