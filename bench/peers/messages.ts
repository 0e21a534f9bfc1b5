/**
 * One end of a measurement of messages: `KIND LINK FIGURE SIZE server|client PORT`. The client
 * prints the figure.
 */
import type { Kind, Plan } from './messages/end.js';
import { type Figure, measure, serve } from './messages/exchanges.js';
import { openEnd } from './messages/open.js';

type Arguments = [Kind, Plan['link'], Figure, size: string, role: string, port: string];

const [kind, link, figure, size, role, port] = process.argv.slice(2) as Arguments;
const end = await openEnd({
  kind,
  link,
  size: Number(size),
  isServer: role === 'server',
  port: Number(port),
  echoes: figure === 'round-trip',
  onMessage: serve(figure, Number(size)),
});
if (role === 'client') await measure(end, figure);
