import type { End, Plan } from './end.js';

/** Loads only the library that the plan's kind uses. */
export async function openEnd(plan: Plan): Promise<End> {
  if (plan.kind === 'zeromq') return (await import('./zeromq.js')).zeromqEnd(plan);
  if (plan.kind === 'flat') return (await import('./flat.js')).flatEnd(plan);
  if (plan.kind.startsWith('net')) return (await import('./net.js')).netEnd(plan);
  return (await import('./channel.js')).channelEnd(plan);
}
