import { testOnSoft } from './on-soft.js';
import { connectionNameCases } from './suite/names.js';
import { safetyCases } from './suite/safety.js';

testOnSoft('shm', { ...connectionNameCases, ...safetyCases('tcp') });
