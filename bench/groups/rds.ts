import { compare, type Group, type Settings } from '../comparison.js';
import { bothEnds, freePort, pathOf } from '../programs.js';
import { labGroup } from './rxe.js';

const ours = async (settings: Settings, link: string): Promise<number> =>
  bothEnds(settings, [process.execPath, pathOf('peers/rds-rate.js')], [await freePort(), link]);

const dgram = async (settings: Settings): Promise<number> =>
  bothEnds(settings, [process.execPath, pathOf('peers/dgram-rate.js')], [await freePort()]);

export const rds: Group = {
  name: 'rds',
  title: 'udapl/rds on the software device, against node:dgram',
  needs: {},
  run: (settings) =>
    compare(
      settings.pairs,
      { name: 'node:dgram', unit: 'messages/s', measure: () => dgram(settings) },
      (['shm', 'tcp'] as const).map((link) => ({
        figure: `64-byte message rate, ${link}`,
        target: { atLeast: 3 },
        measure: () => ours(settings, link),
      })),
    ),
};

export const rdsRxe = labGroup(
  'rds-rxe',
  "udapl/rds on the lab's rxe0, against a plain endpoint and the kernel's RDS",
  'groups/rds-guest.js',
  { gcc: 'gcc' },
);
