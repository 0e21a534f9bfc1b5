/** The parts share one process, since each is too short for its own. */
import './registry.js';
import './verbs/without-device.js';
