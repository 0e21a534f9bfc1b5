/** `node dist/bench/null-device/main.js` prints this one benchmark as JSON. */
import { measureNullDevice } from './index.js';

console.log(JSON.stringify(await measureNullDevice()));
