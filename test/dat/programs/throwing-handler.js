import { config } from 'rxjs';
import { openAdapter } from 'udapl';

const ia = openAdapter('soft');
const evd = ia.createEventDispatcher();
const seen = { thrower: [], other: [], reported: [] };
config.onUnhandledError = (error) => seen.reported.push(error.message);
evd.events$.subscribe(({ data }) => {
  seen.thrower.push(data);
  if (data === 2) throw new Error('from the handler');
});
evd.events$.subscribe(({ data }) => seen.other.push(data));
for (const data of [1, 2, 3]) evd.post(data);
ia.close();
process.on('exit', () => console.log(JSON.stringify(seen)));
