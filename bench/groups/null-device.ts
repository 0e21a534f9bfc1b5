import { type Group, type Row, rowOf } from '../comparison.js';
import { measureNullDevice, type Rounds } from '../null-device/index.js';

export const nullDevice: Group = {
  name: 'null-device',
  title: 'what a post and its completion cost on verbs, against a bare koffi loop',
  needs: {
    gcc: 'gcc',
    'libibverbs-dev': '/usr/include/infiniband/verbs.h',
    'librdmacm-dev': '/usr/include/rdma/rdma_cma.h',
  },
  async run({ cpus }) {
    const result = await measureNullDevice({ cpu: cpus[0] });
    const cost = (figure: string, { ours, bare }: Rounds, atMost: number): Row =>
      rowOf({ figure, target: { atMost } }, ours, { name: 'koffi', unit: 'ns' }, bare);
    return [
      cost('Post and completion', result.single, 1.4),
      cost('Corked in batches of 32', result.corked, 0.5),
      cost('Corked and suppressed', result.suppressed, 0.35),
      {
        figure: 'Suppressed sends',
        unit: 'for each completion',
        ours: result.sendsPerCompletion,
        target: { atLeast: 16 },
      },
      {
        figure: 'Garbage collections',
        unit: 'in 10 million',
        ours: result.collections,
        target: { atMost: 0 },
      },
    ];
  },
};
