import { Observable } from 'rxjs';
import type { AdapterInfo } from '../../provider/attributes.js';
import { watchProviders } from '../../provider/registry.js';
import { engine } from '../../runtime/engine.js';
import { inSubscriberContext } from '../../runtime/streams.js';
import { listAdapters } from './open-adapter.js';

/**
 * What `listAdapters()` gives: at once, and again whenever a device, a port or an address may have
 * come or gone. Two lists in a row can be equal, as when a device has been deleted and added again.
 */
export function watchAdapters(): Observable<AdapterInfo[]> {
  return new Observable<AdapterInfo[]>((subscriber) => {
    const report = (): void => subscriber.next(listAdapters());
    engine.hold();
    subscriber.add(watchProviders(report));
    subscriber.add(() => engine.release());
    report();
  }).pipe(inSubscriberContext);
}
