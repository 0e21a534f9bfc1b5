import { type Group, medianOf, type Row } from '../comparison.js';
import { MEMORY_FLAGS, pathOf, run } from '../programs.js';

async function rowFor(pairs: number, link: string): Promise<Row> {
  const command = [process.execPath, ...MEMORY_FLAGS, pathOf('scaling/idle-channels.js')];
  const measure = async (): Promise<number> =>
    Number(await run(command, { env: { UDAPL_LINKS: link } }));
  const figure = `Each end of an idle channel, ${link}`;
  return { figure, unit: 'KiB', ours: await medianOf(pairs, measure), target: { atMost: 128 } };
}

export const idleChannel: Group = {
  name: 'idle-channel',
  title: 'the memory of a channel that has carried small and large messages, and gone idle',
  needs: {},
  run: async ({ pairs }) => [await rowFor(pairs, 'shm'), await rowFor(pairs, 'tcp')],
};
