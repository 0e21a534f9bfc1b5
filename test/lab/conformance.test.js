/** The conformance suite between processes: on siw0 by itself, and on rxe0 as `udapl verify` runs it. */
import { conformanceCases } from 'udapl/testing';
import { labTest, sharedRun } from './lab.js';

/** For each device, the attributes that may excuse a case, and which cases they must excuse. */
const EXCUSES = {
  rxe0: { enforcesWindowBounds: /^windows: .* a byte (past the end|too early)/ },
  siw0: {
    placesOnCompletion: /^protection: a failure is reported even if suppressed/,
    sendWaitsForReceive: new RegExp(
      [
        'sends that the peer never takes',
        'a receiver with few receives',
        'a send that waits for a receive',
        'a slow receiver holds back',
        'sends wait while the queue is empty',
      ].join('|'),
    ),
    solicitedNotification: /^dispatchers: with solicited notification/,
    zeroBasedRegions: /^regions: a zero-based region/,
    windows: /^windows: (for a zone|a bind on an ended)/,
    endpointWindows: /^windows: (for an endpoint|a send)/,
    immediateData: /^immediate data:/,
    atomics: /^atomics:/,
    growsSharedQueues: /^shared queues: the queue grows/,
  },
};

const VERIFY = 'node dist/cli/main.js verify --json --timeout 120000';
// Only host 1 prints, since long lines from two hosts would run into each other.
const boot = sharedRun(
  `node test/testing/report.js siw0:process; status=$?
  until [[ -e /run/lab/done ]]; do sleep 0.2; done; echo "verify $(tr -d '\\n' </run/lab/report)"
  exit $status`,
  { peer: `${VERIFY} >/run/lab/report; status=$?; touch /run/lab/done; exit $status` },
);

/** Asserts that exactly the cases with an excuse did not pass, and that each was skipped for it. */
function assertExcused(t, device, notPassed) {
  const excuses = EXCUSES[device];
  const lackOf = (name) => Object.keys(excuses).find((attribute) => excuses[attribute].test(name));
  for (const { name, outcome, reason } of notPassed) {
    t.is(outcome, 'skipped', `${name}\n${reason}`);
    t.regex(reason, new RegExp(`^${lackOf(name)} is false`), name);
  }
  t.deepEqual(
    notPassed.map(({ name }) => name),
    conformanceCases.filter(lackOf),
  );
}

async function verifyOutput(t) {
  const { output } = await boot();
  const match = /^verify (.+)$/m.exec(output);
  t.assert(match, output.slice(-4000));
  return match[1];
}

labTest('siw0 conforms, and skips only what it is known to lack', async (t) => {
  const { output } = await boot();
  const results = (output.match(/^\{"run":.*/gm) ?? []).map((line) => JSON.parse(line));
  t.is(results.length, conformanceCases.length, output.slice(-4000));
  assertExcused(
    t,
    'siw0',
    results.filter(({ outcome }) => outcome !== 'passed'),
  );
});

labTest('rxe0 conforms, and skips only what it is known to lack', async (t) => {
  const { failures, skips, passed } = JSON.parse(await verifyOutput(t));
  t.deepEqual(failures, []);
  assertExcused(
    t,
    'rxe0',
    skips.map((skip) => ({ ...skip, outcome: 'skipped' })),
  );
  // Besides the cases: the adapter opens, doctor's checks, and three perf tests.
  t.true(passed + skips.length >= conformanceCases.length + 5);
});

labTest('udapl verify passes on rxe0, and its report has no address', async (t) => {
  const text = await verifyOutput(t);
  const report = JSON.parse(text);
  const device = { name: 'rxe0', driver: 'rdma_rxe', linkLayer: 'ethernet' };
  t.like(report, { failed: 0, device });
  t.is(report.perf.length, 3);
  t.regex(report.versions.rdmaCore, /^\d+\.\d+$/);
  t.notRegex(text, /192\.0\.2|fe80|2001:db8|5054/);
});

labTest('the suite leaves nothing that keeps its process from ending cleanly', async (t) => {
  const { status, output } = await boot();
  t.is(status, 0, output.slice(-4000));
});
