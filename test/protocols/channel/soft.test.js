/** The channel suite on both links of the software device. The lab runs it on RDMA devices. */
import test from 'ava';
import { quickOrFull } from '../../matrix.js';
import { suite } from './suite/index.js';
import oneSided from './suite/one-sided.js';
import processes from './suite/processes.js';
import { Rig } from './suite/rig.js';

const withoutLongWaits = Object.entries(suite).filter(([title]) => !(title in processes));
const checksByLink = quickOrFull(
  {
    shm: withoutLongWaits,
    tcp: Object.entries(suite).filter(
      ([title]) => title.startsWith('every size') || title in oneSided,
    ),
  },
  { shm: Object.entries(suite), tcp: Object.entries(suite) },
);

for (const [link, checks] of Object.entries(checksByLink)) {
  for (const [title, check] of checks) {
    test.serial(`${link}: ${title}`, (t) => t.notThrowsAsync(Rig.run(link, check)));
  }
}
