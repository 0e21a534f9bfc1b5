import { testOnSoft } from './on-soft.js';
import { connectionCases, datagramCases } from './suite/index.js';
import { connectionNameCases } from './suite/names.js';
import { safetyCases } from './suite/safety.js';

testOnSoft('shm', {
  ...connectionCases,
  ...connectionNameCases,
  ...safetyCases('tcp'),
  ...datagramCases,
});
