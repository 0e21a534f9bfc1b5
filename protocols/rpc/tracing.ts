/** Calls on `node:diagnostics_channel`. A stream is traced like a promise that settles at its end. */
import { type TracingChannel, tracingChannel } from 'node:diagnostics_channel';
import { handled } from '../../runtime/pending.js';

export const CALLS = tracingChannel('udapl:rpc:call');
export const HANDLERS = tracingChannel('udapl:rpc:handler');

/** Ends a trace. */
export interface Trace {
  resolve(result: unknown): void;
  reject(error: unknown): void;
}

/** Node 20.0 has no `hasSubscribers` on the tracing channel itself. */
export const isTraced = ({ start, end, asyncStart, asyncEnd, error }: TracingChannel): boolean =>
  start.hasSubscribers ||
  end.hasSubscribers ||
  asyncStart.hasSubscribers ||
  asyncEnd.hasSubscribers ||
  error.hasSubscribers;

/** Runs `begin` within the stores that are bound to the channel. What it throws fails the trace too. */
export function trace(
  channel: TracingChannel,
  message: object,
  begin: (trace: Trace) => void,
): void {
  const run = (): Promise<unknown> => {
    let settlers!: Trace;
    const ended = new Promise((resolve, reject) => (settlers = { resolve, reject }));
    begin(settlers);
    return ended;
  };
  void handled(channel.tracePromise(run, message));
}
