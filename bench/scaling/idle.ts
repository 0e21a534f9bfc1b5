/** Connections that have carried one message, and then wait with a receive posted. */
import { mergeMap } from 'rxjs';
import type { Endpoint, ProtectionZone } from '../../dat/index.js';

export function acceptIdle(zone: ProtectionZone, port: number): number {
  const receiveBuffer = zone.allocate(8);
  const listener = zone.adapter.listen({ port });
  const accepted = listener.requests$.pipe(
    mergeMap(async (request) => {
      const endpoint = zone.createEndpoint();
      const first = endpoint.receive(receiveBuffer);
      void endpoint.receive(receiveBuffer);
      await request.accept(endpoint);
      await first;
    }),
  );
  accepted.subscribe();
  return listener.port;
}

export async function connectIdle(
  zone: ProtectionZone,
  port: number,
  count: number,
): Promise<Endpoint[]> {
  const memory = zone.allocate(8);
  const endpoints = [];
  while (endpoints.length < count) {
    const endpoint = zone.createEndpoint();
    void endpoint.receive(memory);
    await endpoint.connect({ port });
    await endpoint.send(memory);
    endpoints.push(endpoint);
  }
  return endpoints;
}
