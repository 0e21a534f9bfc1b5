/** The server of `udapl perf`. The client chooses the plan, and the server only responds. */
import { concatMap, firstValueFrom } from 'rxjs';
import type { ConnectionRequest, InterfaceAdapter, ServicePoint } from '../../dat/index.js';
import { printable } from '../../support/printable.js';
import { CommandError } from '../terminal.js';
import { fillPattern, Connection, type Responder, SERVER_SEED } from './connection.js';
import { LATENCY_DEPTH, latencyResponder } from './latency.js';
import { decodeHello, encodeHello, isLatency, type Test } from './plan.js';
import { throughputDepth, throughputResponder } from './throughput.js';

interface Admitted {
  readonly request: ConnectionRequest;
  readonly connection: Connection;
  readonly responder: Responder;
}

/** Serves the first client that asks for `test` within our limits. */
export async function serve(
  adapter: InterfaceAdapter,
  listener: ServicePoint,
  test: Test,
): Promise<void> {
  const { request, connection, responder } = await firstValueFrom(
    listener.requests$.pipe(concatMap((request) => admit(adapter, request, test))),
  );
  const { endpoint, plan, region, local } = connection;
  await request.accept(endpoint, { privateData: encodeHello(plan, region.remote()) });
  listener.close();
  try {
    await responder.run();
  } catch (error) {
    if (local.finishedFlag.bytes[0] !== 0) return;
    if (endpoint.state !== 'disconnected') throw error;
    throw endpoint.error ?? new CommandError('The client went away before it had finished');
  }
}

/** Sets up an endpoint for a request. On failure, rejects it with the reason and returns []. */
function admit(adapter: InterfaceAdapter, request: ConnectionRequest, test: Test): Admitted[] {
  let connection;
  try {
    const { plan, memory } = decodeHello(request.privateData);
    if (plan.test !== test) throw new CommandError(`the server runs ${test}, not ${plan.test}`);
    connection = new Connection(
      adapter,
      plan,
      isLatency(test) ? LATENCY_DEPTH : throughputDepth(test),
    );
    const client = connection.peerBuffers(memory);
    fillPattern(connection.local.sendBuffer.bytes, SERVER_SEED);
    const responder = isLatency(test)
      ? latencyResponder(connection, client)
      : throughputResponder(connection);
    return [{ request, connection, responder }];
  } catch (error) {
    connection?.close();
    const { message } = error as Error;
    const limit = adapter.attributes.maxPrivateData.reject;
    request.reject({ privateData: Buffer.from(message).subarray(0, limit) });
    console.error(printable(`Refused ${request.remote.address}: ${message}`));
    return [];
  }
}
