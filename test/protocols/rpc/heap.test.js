import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import test from 'ava';
import { connect } from 'udapl/rpc';

const PROGRAM = fileURLToPath(new URL('programs/small-heap.js', import.meta.url));

// An empty Map takes 2 bytes to send, and about 190 of the heap.
for (const [kind, maps, calls] of [
  ['small', 8000, 400],
  ['large', 80_000, 40],
]) {
  test.serial(`a client whose ${kind} values would fill the heap is dropped first`, async (t) => {
    const stdio = ['pipe', 'pipe', 'inherit'];
    const server = spawn(process.execPath, ['--max-old-space-size=200', PROGRAM], { stdio });
    t.teardown(() => server.kill('SIGKILL'));
    const exited = once(server, 'exit');
    const options = { adapter: 'soft', port: Number(await once(server.stdout, 'data')) };
    const [greedy, other] = await Promise.all([connect(options), connect(options)]);
    t.teardown(() => Promise.all([greedy.close(), other.close()]));

    const value = Array.from({ length: maps }, () => new Map());
    const held = Array.from({ length: calls }, () => greedy.call('hold', value));
    await t.throwsAsync(held[0], { code: 'DAT_CONNECTION_EVENT_BROKEN' });
    await greedy.close();
    t.is(await other.call('count'), 0);
    server.stdin.end();
    t.deepEqual(await exited, [0, null]);
  });
}

test.serial('a call whose result would fill the heap fails', async (t) => {
  const program = fileURLToPath(new URL('programs/hoarder.js', import.meta.url));
  const flags = ['--max-old-space-size=200', program];
  const { stdout } = await promisify(execFile)(process.execPath, flags);
  t.is(stdout, 'DAT_CONNECTION_EVENT_BROKEN DAT_INSUFFICIENT_RESOURCES\n');
});
