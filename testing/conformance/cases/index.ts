import type { Case } from '../case.js';
import { atomics } from './atomics.js';
import { connecting } from './connecting.js';
import { disconnecting } from './disconnecting.js';
import { dispatchers } from './dispatchers.js';
import { endpoints } from './endpoints.js';
import { immediateData } from './immediate-data.js';
import { messages } from './messages.js';
import { notification } from './notification.js';
import { oneSided } from './one-sided.js';
import { promises } from './promises.js';
import { protection } from './protection.js';
import { regions } from './regions.js';
import { servicePoints } from './service-points.js';
import { sharedQueues } from './shared-queues.js';
import { streams } from './streams.js';
import { windows } from './windows.js';

const TOPICS: Record<string, readonly Case[]> = {
  connecting,
  disconnecting,
  messages,
  'one-sided': oneSided,
  protection,
  promises,
  streams,
  dispatchers,
  notification,
  regions,
  windows,
  endpoints,
  'immediate data': immediateData,
  atomics,
  'shared queues': sharedQueues,
  'service points': servicePoints,
};

export const CASES: readonly Case[] = Object.entries(TOPICS).flatMap(([topic, cases]) =>
  cases.map((test) => ({ ...test, name: `${topic}: ${test.name}` })),
);
