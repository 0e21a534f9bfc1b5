/** Programs that run on a simulated host, and print JSON. */
import { once } from 'node:events';
import { openMadDevice } from 'udapl/mad';

const managementClass = 0x09;
const ECHO = 0xf1;
const SWALLOW = 0xf2;
const STREAMED = 0xf3;
const UNKNOWN = 0xf4;

const outcomeOf = (promise) => promise.catch(({ code, message }) => ({ code, message }));

const PROGRAMS = {
  /** Makes the calls, each a method of the port and its arguments, all at once. */
  call: (device, calls) =>
    Promise.all(calls.map(([method, ...args]) => outcomeOf(device.port()[method](...args)))),

  /** Serves until its input ends. */
  async server(device) {
    const seen = [];
    const service = device.serve({
      managementClass,
      methods: [1, 2, 3],
      handler({ attribute, method, data, from }) {
        seen.push({ attribute, method, from: from.lid });
        if (attribute === ECHO) return { data: data.map((byte) => byte + 1) };
        return attribute === SWALLOW ? 'consumed' : 'declined';
      },
    });
    service.requests$.subscribe((request) =>
      request.attribute === STREAMED ? request.reply({ status: 0x100 }) : request.decline(),
    );
    console.log('ready');
    await once(process.stdin.resume(), 'end');
    return seen;
  },

  async client(device, lid) {
    const port = device.port();
    const ask = (request, options = { timeout: 60_000 }) =>
      port.request({ lid }, { managementClass, ...request }, options);
    port.send({ lid }, { managementClass, attribute: SWALLOW });
    const consumed = await outcomeOf(ask({ attribute: SWALLOW }, { timeout: 20, retries: 1 }));
    const echo = await ask({ attribute: ECHO, method: 2, data: Uint8Array.of(1, 2, 3) });
    return {
      consumed,
      echo: [echo.method, ...echo.data.subarray(0, 4)],
      streamed: (await ask({ attribute: STREAMED })).status,
      declined: (await ask({ attribute: UNKNOWN })).status,
    };
  },
};

const [name, argument = 'null'] = process.argv.slice(2);
const device = openMadDevice();
console.log(JSON.stringify(await PROGRAMS[name](device, JSON.parse(argument))));
// The others show that an idle device lets the process end.
if (name === 'server') device.close();
