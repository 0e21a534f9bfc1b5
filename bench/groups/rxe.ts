import { labGroup } from '../lab.js';

export const rxe = labGroup(
  'rxe',
  "verbs on the lab's rxe0, against perftest in the same boot",
  'groups/rxe-guest.js',
  { perftest: 'ib_send_lat' },
);
