/** One suite for every adapter: checks by title, each a function of a rig. */
import messages from './messages.js';

export const suite = { ...messages };
