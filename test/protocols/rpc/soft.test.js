/** The RPC suite on both links of the software device. The lab runs it on RDMA devices. */
import test from 'ava';
import { suite } from './suite/index.js';
import { Rig } from './suite/rig.js';
import softOnly from './suite/soft-only.js';

for (const link of ['shm', 'tcp']) {
  for (const [title, check] of Object.entries({ ...suite, ...softOnly })) {
    test.serial(`${link}: ${title}`, (t) => t.notThrowsAsync(Rig.run(link, check)));
  }
}
