/** Starts peers, and kills each at a random moment. */
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { oneOf, upTo } from './bytes.js';

const PEER = fileURLToPath(new URL('peer.js', import.meta.url));
const MAX_LIFE_MS = 2000;
const MAX_EARLY_LIFE_MS = 100;

/**
 * Runs one peer, and kills it while it sets up (`early`), or after every kind of traffic has gone
 * both ways.
 */
async function runAndKillPeer(settings, link, early, maxLife) {
  const env = { ...process.env, UDAPL_LINKS: link };
  const peer = fork(PEER, [JSON.stringify(settings)], { env, execArgv: [] });
  const [moment, life] = early ? ['started', MAX_EARLY_LIFE_MS] : ['verified', maxLife];
  peer.on('message', async (message) => {
    if (message !== moment) return;
    await sleep(early ? upTo(life) : Math.random() * life);
    peer.kill('SIGKILL');
  });
  const [status, signal] = await once(peer, 'exit');
  if (!peer.killed || signal !== 'SIGKILL')
    throw new Error(`A peer ended with ${signal ?? status}`);
}

/**
 * Keeps a peer on each of the software device's `links` for this long. Resolves with the number
 * killed, once none is left.
 */
export async function runRound(settings, milliseconds, links = ['shm', 'tcp']) {
  const end = performance.now() + milliseconds;
  let kills = 0;
  const loops = links.map(async (link) => {
    let early = false;
    do {
      await runAndKillPeer(settings, link, early, Math.min(milliseconds, MAX_LIFE_MS));
      kills++;
      early = oneOf(true, false, false, false);
    } while (performance.now() < end);
  });
  await Promise.all(loops);
  return kills;
}
