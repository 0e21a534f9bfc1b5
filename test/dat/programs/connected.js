import { openAdapter } from 'udapl';
import { connect } from '../../helpers.js';

/** Two connected endpoints that nothing listens for or waits on. */
export async function connected(options, adapter = 'soft') {
  const ia = openAdapter(adapter, options);
  const pz = ia.createProtectionZone();
  const evd = ia.createEventDispatcher();
  const [a, b] = [0, 1].map(() => pz.createEndpoint({ requests: evd, receives: evd }));
  await connect(a, b);
  return { ia, pz, evd, a, b, lmr: pz.allocate(64, { access: ['remote-write'] }) };
}
