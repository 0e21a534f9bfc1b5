import { testOnSoft } from './on-soft.js';
import { connectionCases, datagramCases } from './suite/index.js';

testOnSoft('tcp', { ...connectionCases, ...datagramCases });
