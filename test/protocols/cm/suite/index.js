/** One suite for `udapl/cm`, which runs on each link of `soft` and, in the lab, on real devices. */
import connecting from './connecting.js';
import datagrams from './datagrams.js';
import listening, { listeningCases } from './listening.js';
import { privateDataCases } from './private-data.js';

export const connectionCases = {
  ...connecting,
  ...listening,
  ...listeningCases('tcp'),
  ...privateDataCases('tcp'),
};

export const datagramCases = { ...datagrams, ...listeningCases('udp'), ...privateDataCases('udp') };
