import assert from 'node:assert/strict';
import { failureOf } from '../../../helpers.js';
import { text } from './world.js';

const samples = (limit) => [
  new Uint8Array(0),
  Uint8Array.of(1, 2, 3, 4, 0),
  Uint8Array.from({ length: limit }, (_, index) => 255 - index),
];

function padded(bytes, length) {
  const whole = new Uint8Array(length);
  whole.set(bytes);
  return whole;
}

async function limitsOf(w, { portSpace, framePrivateData }) {
  const id = w.id({ portSpace });
  await id.bind({ host: w.host });
  const { attributes } = id.adapter;
  const { maxPrivateData } = portSpace === 'udp' ? attributes.datagrams : attributes;
  const entries = Object.entries(maxPrivateData);
  return Object.fromEntries(entries.map(([name, max]) => [name, framePrivateData ? max - 2 : max]));
}

export function privateDataCases(portSpace) {
  const cases = {};
  for (const framePrivateData of [false, true]) {
    const options = { portSpace, framePrivateData };
    const kind = `${portSpace}: ${framePrivateData ? 'framed' : 'plain'} private data`;
    const arrival = framePrivateData ? 'as it was sent' : 'padded to the limit';

    cases[`${kind} arrives ${arrival}`] = async (w) => {
      const limits = await limitsOf(w, options);
      for (let index = 0; index < 3; index++) {
        const sent = (message) => samples(limits[message])[index];
        const expected = (message) =>
          framePrivateData ? sent(message) : padded(sent(message), limits[message]);

        const taken = await w.knock(options, { privateData: sent('connect') });
        assert.deepEqual(taken.server.privateData, expected('connect'));
        await taken.server.accept({ privateData: sent('accept') });
        assert.deepEqual((await taken.connected).privateData, expected('accept'));

        const refused = await w.knock(options);
        await refused.server.reject({ privateData: sent('reject') });
        assert.deepEqual((await failureOf(refused.connected)).privateData, expected('reject'));
      }
    };

    cases[`${kind} past the limit is refused before anything is sent`] = async (w) => {
      const limits = await limitsOf(w, options);
      const refuses = (message, call) =>
        assert.rejects(call({ privateData: new Uint8Array(limits[message] + 1) }), {
          code: 'DAT_INVALID_PARAMETER',
          message: new RegExp(`at most ${limits[message]} with an? ${message}`),
        });
      const { listener, target } = await w.listener(options);
      await refuses('connect', (data) => w.id(options).connect({ ...target, ...data }));
      const client = w.id(options);
      await client.resolveAddress(target);
      await refuses('connect', (data) => client.connect(data));

      const connected = client.connect();
      const server = await w.request(listener);
      await refuses('accept', (data) => server.accept(data));
      await refuses('reject', (data) => server.reject(data));
      await Promise.all([server.accept(), connected]);
      assert.equal(listener.adapter.counters().requests, 1);
    };
  }

  cases[`${portSpace}: an id that frames its private data refuses data with no frame`] = async (
    w,
  ) => {
    const framing = { portSpace, framePrivateData: true };
    const privateData = text('plain');
    const strict = await w.listener(framing);
    const knock = w.id({ portSpace }).connect({ ...strict.target, privateData });
    await assert.rejects(knock, { reason: 'peer-rejected' });
    void failureOf(w.id({ portSpace }).connect(strict.target));
    assert.equal((await w.request(strict.listener)).privateData.length, 0);

    const { listener, target } = await w.listener({ portSpace });
    const failure = failureOf(w.id(framing).connect(target));
    void (await w.request(listener)).accept({ privateData });
    assert.match((await failure).message, /not framed/);
  };
  return cases;
}
