/** `udapl/mad` on a fake driver. The parts share one process, since each is too short for its own. */
import './suite/agents.js';
import './suite/fabric.js';
import './suite/requests.js';
import './suite/safety.js';
import './suite/service.js';
