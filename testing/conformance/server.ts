/** Runs the server side of each case that the runner asks for. */
import { CASES } from './cases/index.js';
import { type AdapterChoice, SideRunner } from './side-runner.js';

export type Command =
  | { readonly type: 'start'; readonly name: string; readonly adapter: AdapterChoice }
  | { readonly type: 'oob'; readonly value: unknown }
  | { readonly type: 'stop' };

export type Reply =
  | { readonly type: 'ready' }
  | { readonly type: 'oob'; readonly value: unknown }
  | { readonly type: 'done'; readonly failure: string | undefined };

/** Returns the handler for the runner's commands. */
export function serve(reply: (message: Reply) => void): (command: Command) => void {
  let runner: SideRunner | undefined;
  reply({ type: 'ready' });
  return (command) => {
    if (command.type === 'oob') runner?.deliver(command.value);
    else if (command.type === 'stop') runner?.stop();
    else {
      const test = CASES.find(({ name }) => name === command.name);
      if (test === undefined) throw new Error(`There is no case called ${command.name}`);
      runner = new SideRunner((value) => reply({ type: 'oob', value }));
      void runner
        .run(test, 'server', command.adapter)
        .then((failure) => reply({ type: 'done', failure }));
    }
  };
}
