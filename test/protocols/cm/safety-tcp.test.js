import { testOnSoft } from './on-soft.js';
import { connectionNameCases, datagramNameCases } from './suite/names.js';
import { safetyCases } from './suite/safety.js';

testOnSoft('tcp', {
  ...connectionNameCases,
  ...safetyCases('tcp'),
  ...datagramNameCases,
  ...safetyCases('udp'),
});
