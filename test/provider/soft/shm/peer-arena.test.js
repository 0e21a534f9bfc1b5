import { openSync, readFileSync } from 'node:fs';
import test from 'ava';
import { Arena } from '../../../../dist/provider/soft/shm/arena.js';
import { PeerArena } from '../../../../dist/provider/soft/shm/peer-arena.js';

const countMappings = () => readFileSync('/proc/self/maps', 'utf8').match(/udapl-arena/g).length;

test('allocations that a living peer has freed are unmapped, and its others are not', (t) => {
  const arena = new Arena();
  const peer = PeerArena.join(openSync(`/proc/self/fd/${arena.file}`, 'r+'), new Map());
  const map = ({ fileOffset, fileLength }) => peer.map(fileOffset, fileLength, 0, 1);
  const kept = arena.allocate(1, false);
  kept.bytes[0] = 7;
  const mapping = map(kept);
  const before = countMappings();
  for (let value = 1; value < 200; value++) {
    const brief = arena.allocate(1, false);
    map(brief).bytes[0] = value;
    t.is(brief.bytes[0], value);
    brief.release();
  }
  t.true(countMappings() - before <= 8);
  t.is(map(kept), mapping);
  t.is(mapping.bytes[0], 7);
  peer.leave();
});
