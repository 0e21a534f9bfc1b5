/** Questions and answers between the soak's processes and threads, apart from the traffic. */
import { failIfStalled, ignoreLoss } from './faults.js';

/** Answers the other side with `answers`. Returns `ask(question, argument)`. */
function converse(send, subscribe, answers) {
  const waiting = new Map();
  let lastId = 0;
  subscribe(async ({ id, question, value }) => {
    if (question !== undefined) return send({ id, value: await answers[question](value) });
    waiting.get(id)(value);
    waiting.delete(id);
  });
  return (question, value) =>
    new Promise((resolve) => {
      waiting.set(++lastId, resolve);
      send({ id: lastId, question, value });
    });
}

/** `port` is a child process or a worker, or their `process` or `parentPort`. */
export function converseOverPort(port, answers) {
  const ask = converse(
    (message) => (port.send ?? port.postMessage).call(port, message),
    (hear) => port.on('message', hear),
    answers,
  );
  return (question, value) => failIfStalled(ask(question, value), `No answer to '${question}'`);
}

export const converseOverChannel = (channel, answers) =>
  converse(
    (message) => channel.send(Buffer.from(JSON.stringify(message))).catch(ignoreLoss),
    async (hear) => {
      try {
        for await (const { data } of channel) hear(JSON.parse(Buffer.from(data)));
      } catch (error) {
        ignoreLoss(error);
      }
    },
    answers,
  );
