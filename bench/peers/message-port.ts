/**
 * The exchanges of messages.ts between a thread and its worker: `FIGURE SIZE SERVER_CPU`. It prints
 * the figure.
 */
import { execFileSync } from 'node:child_process';
import { readlinkSync } from 'node:fs';
import { basename } from 'node:path';
import {
  isMainThread,
  MessageChannel,
  type MessagePort,
  Worker,
  workerData,
} from 'node:worker_threads';
import type { End } from './messages/end.js';
import { type Figure, measure, serve } from './messages/exchanges.js';

const argv = process.argv.slice(2);
const [figure, size, serverCpu] = [argv[0] as Figure, Number(argv[1]), argv[2]];

/** A port has no back-pressure, so the server acknowledges each burst, and two are in flight. */
function portEnd(port: MessagePort): End {
  const message = new Uint8Array(size).fill(1);
  const handler = serve(figure, size);
  let bursts = 0;
  let onAcknowledged: (() => void) | undefined;
  const end: End = {
    onMessage: (length) => handler(length, end),
    sendOne: () => port.postMessage(message),
    async sendMany(count) {
      for (let i = 0; i < count; i++) port.postMessage(message);
      port.postMessage('burst');
      if (++bursts === 2) await new Promise<void>((resolve) => (onAcknowledged = resolve));
    },
    sendEndMarker: () => port.postMessage(new Uint8Array()),
    close: () => new Promise((resolve) => port.once('close', resolve).close()),
  };
  port.on('message', (data: Uint8Array | 'burst' | 'acknowledged') => {
    if (data === 'burst') port.postMessage('acknowledged');
    else if (data !== 'acknowledged') end.onMessage(data.length);
    else if (bursts-- === 2) onAcknowledged?.();
  });
  return end;
}

if (isMainThread) {
  const { port1, port2 } = new MessageChannel();
  new Worker(new URL(import.meta.url), { argv, workerData: port2, transferList: [port2] });
  await measure(portEnd(port1), figure);
} else {
  execFileSync('taskset', ['-pc', serverCpu, basename(readlinkSync('/proc/thread-self'))]);
  portEnd(workerData as MessagePort);
}
