/** Runs the server's end of each case that the runner asks for. */
import { CASES } from './cases/index.js';
import { type AdapterChoice, End } from './end.js';

export type Order =
  | { readonly type: 'start'; readonly name: string; readonly adapter: AdapterChoice }
  | { readonly type: 'tell'; readonly value: unknown }
  | { readonly type: 'stop' };

export type Reply =
  | { readonly type: 'ready' }
  | { readonly type: 'tell'; readonly value: unknown }
  | { readonly type: 'done'; readonly failure: string | undefined };

/** Returns what to call with each order. */
export function serve(reply: (message: Reply) => void): (order: Order) => void {
  let end: End | undefined;
  reply({ type: 'ready' });
  return (order) => {
    if (order.type === 'tell') end?.deliver(order.value);
    else if (order.type === 'stop') end?.stop();
    else {
      const test = CASES.find(({ name }) => name === order.name);
      if (test === undefined) throw new Error(`There is no case called ${order.name}`);
      end = new End((value) => reply({ type: 'tell', value }));
      void end
        .run(test, 'server', order.adapter)
        .then((failure) => reply({ type: 'done', failure }));
    }
  };
}
