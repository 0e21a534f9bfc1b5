/** Prints the error of a notification object that can get no descriptor. */
import { openSync } from 'node:fs';
import { openAdapter } from 'udapl';

const cno = openAdapter('soft').createNotificationObject();
const { stdout } = process;
try {
  for (;;) openSync('/dev/null');
} catch {
  // None is left.
}
try {
  stdout.write(`${cno.descriptor}`);
} catch (error) {
  stdout.write(`${error.code} ${error.cause?.code}`);
}
