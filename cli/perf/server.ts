/** The server of `udapl perf`. It learns the plan from its client, and only ever answers. */
import { concatMap, firstValueFrom } from 'rxjs';
import type { ConnectionRequest, InterfaceAdapter, ServicePoint } from '../../dat/index.js';
import { printable } from '../../support/printable.js';
import { CommandError } from '../terminal.js';
import { fillPattern, Lane, type Responder, SERVER_SEED } from './lane.js';
import { LATENCY_DEPTH, latencyResponder } from './latency.js';
import { decodeHello, encodeHello, isLatency, type Test } from './plan.js';
import { throughputDepth, throughputResponder } from './throughput.js';

interface Admitted {
  readonly request: ConnectionRequest;
  readonly lane: Lane;
  readonly responder: Responder;
}

/** Serves the first client that asks for `test` within our limits. */
export async function serve(
  adapter: InterfaceAdapter,
  listener: ServicePoint,
  test: Test,
): Promise<void> {
  const { request, lane, responder } = await firstValueFrom(
    listener.requests$.pipe(concatMap((request) => admit(adapter, request, test))),
  );
  const { endpoint, plan, region, mine } = lane;
  await request.accept(endpoint, { privateData: encodeHello(plan, region.remote()) });
  listener.close();
  try {
    await responder.run();
  } catch (error) {
    if (mine.farewell.bytes[0] !== 0) return;
    if (endpoint.state !== 'disconnected') throw error;
    throw endpoint.error ?? new CommandError('The client went away before it had finished');
  }
}

/** Gets ready for a client, or tells it why not. */
function admit(adapter: InterfaceAdapter, request: ConnectionRequest, test: Test): Admitted[] {
  let lane;
  try {
    const { plan, memory } = decodeHello(request.privateData);
    if (plan.test !== test) throw new CommandError(`the server runs ${test}, not ${plan.test}`);
    lane = new Lane(adapter, plan, isLatency(test) ? LATENCY_DEPTH : throughputDepth(test));
    const client = lane.locate(memory);
    fillPattern(lane.mine.outbox.bytes, SERVER_SEED);
    const responder = isLatency(test) ? latencyResponder(lane, client) : throughputResponder(lane);
    return [{ request, lane, responder }];
  } catch (error) {
    lane?.close();
    const { message } = error as Error;
    const limit = adapter.attributes.maxPrivateData.reject;
    request.reject({ privateData: Buffer.from(message).subarray(0, limit) });
    console.error(printable(`Refused ${request.remote.address}: ${message}`));
    return [];
  }
}
