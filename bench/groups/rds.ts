import { compare, type Group } from '../comparison.js';
import { labGroup } from '../lab.js';
import { scriptAtBothEnds } from '../programs.js';

export const rds: Group = {
  name: 'rds',
  title: 'udapl/rds on the software device, against node:dgram',
  needs: {},
  run: (settings) =>
    compare(
      settings.pairs,
      {
        name: 'node:dgram',
        unit: 'messages/s',
        measure: () => scriptAtBothEnds(settings, 'peers/dgram-rate.js'),
      },
      (['shm', 'tcp'] as const).map((link) => ({
        figure: `64-byte message rate, ${link}`,
        target: { atLeast: 3 },
        measure: () => scriptAtBothEnds(settings, 'peers/rds-rate.js', link),
      })),
    ),
};

export const rdsRxe = labGroup(
  'rds-rxe',
  "udapl/rds on the lab's rxe0, against a plain endpoint and the kernel's RDS",
  'groups/rds-guest.js',
  { gcc: 'gcc' },
);
