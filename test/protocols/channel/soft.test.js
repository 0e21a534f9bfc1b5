/** The channel suite on both links of the software device. The lab runs it on RDMA devices. */
import test from 'ava';
import { suite } from './suite/index.js';
import { Rig } from './suite/rig.js';

for (const link of ['shm', 'tcp']) {
  for (const [title, check] of Object.entries(suite)) {
    test.serial(`${link}: ${title}`, (t) => t.notThrowsAsync(Rig.run(link, check)));
  }
}
