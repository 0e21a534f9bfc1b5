/**
 * The suite shares one process, since starting one costs more than most of its tests do. job.js
 * comes first: it counts warnings that a process gives only once.
 */
import './suite/job.js';
import './suite/messages.js';
import './suite/send-modes.js';
import './suite/overlap.js';
import './suite/collectives.js';
import './suite/communicators.js';
import './suite/strided.js';
import './suite/windows.js';
import './suite/getters.js';
import './suite/lost-memory.js';
import './suite/mistakes.js';
import './suite/deaths.js';
