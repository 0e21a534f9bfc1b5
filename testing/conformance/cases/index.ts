import type { Case } from '../case.js';
import { connecting } from './connecting.js';
import { disconnecting } from './disconnecting.js';
import { messages } from './messages.js';
import { oneSided } from './one-sided.js';
import { protection } from './protection.js';

const TOPICS: Record<string, readonly Case[]> = {
  connecting,
  disconnecting,
  messages,
  'one-sided': oneSided,
  protection,
};

export const CASES: readonly Case[] = Object.entries(TOPICS).flatMap(([topic, cases]) =>
  cases.map((test) => ({ ...test, name: `${topic}: ${test.name}` })),
);
