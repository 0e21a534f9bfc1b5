/** Runs a group inside the emulated lab, which has Soft-RoCE. */
import type { Group, Row } from './comparison.js';
import { pathOf, run } from './programs.js';

const SECONDS_PER_PAIR = 120;

/** A group whose `program` runs inside the lab, takes the number of pairs, and prints its rows. */
export const labGroup = (
  name: string,
  title: string,
  program: string,
  needs: Group['needs'],
): Group => ({
  name,
  title,
  needs: {
    'qemu-system-x86': 'qemu-system-x86_64',
    'busybox-static': 'busybox',
    cpio: 'cpio',
    kmod: 'depmod',
    iproute2: 'rdma',
    'ibverbs-providers': '/etc/libibverbs.d/rxe.driver',
    ...needs,
  },
  async run({ pairs }) {
    const guest = [process.execPath, pathOf(program), `${pairs}`];
    const output = await run([pathOf('../../test/lab/rdma-lab'), ...guest], {
      cwd: pathOf('../..'),
      // Leave the time limit to the lab, which also stops its guest.
      env: { RDMA_LAB_TIMEOUT: `${pairs * SECONDS_PER_PAIR}` },
      timeout: 0,
    }).catch((error: unknown) => {
      const { message, stdout = '' } = error as Error & { stdout?: string };
      throw new Error(`${message}\n${stdout}`);
    });
    return JSON.parse(/^\[\{.*/m.exec(output)?.[0] ?? output) as Row[];
  },
});
