import { testOnSoft } from './on-soft.js';
import { connectionCases, datagramCases } from './suite/index.js';
import { connectionNameCases, datagramNameCases } from './suite/names.js';
import { safetyCases } from './suite/safety.js';

testOnSoft('tcp', {
  ...connectionCases,
  ...connectionNameCases,
  ...safetyCases('tcp'),
  ...datagramCases,
  ...datagramNameCases,
  ...safetyCases('udp'),
});
