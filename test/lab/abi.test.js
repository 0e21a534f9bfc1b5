/** Compares every size, offset and constant in ffi/ with the installed C headers. */
import { execFileSync } from 'node:child_process';
import { mkdtempSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { declarations } from '../../dist/ffi/layout.js';
import { AsyncEventType } from '../../dist/ffi/rdma/verbs.js';
import { root, testWith } from './lab.js';

const HEADERS = `
  arpa/inet.h dlfcn.h errno.h fcntl.h limits.h net/if.h netinet/in.h netinet/tcp.h poll.h sched.h
  signal.h stddef.h stdio.h sys/epoll.h sys/eventfd.h sys/file.h sys/ioctl.h sys/mman.h sys/prctl.h
  sys/resource.h sys/socket.h sys/stat.h sys/syscall.h sys/timerfd.h sys/uio.h sys/un.h time.h
  unistd.h linux/futex.h linux/inet_diag.h linux/membarrier.h linux/netlink.h linux/sock_diag.h
  linux/sockios.h infiniband/verbs.h rdma/rdma_cma.h infiniband/umad.h infiniband/umad_sm.h
  infiniband/umad_types.h pmix.h`;

const folder = join(root, 'dist/ffi');
for (const file of readdirSync(folder, { recursive: true })) {
  if (file.endsWith('.js') && !file.endsWith('-main.js')) await import(join(folder, file));
}

/** Asks the C compiler for each expression's value, and returns those that differ. */
function mismatches(claims) {
  const source = [
    '#define _GNU_SOURCE',
    ...HEADERS.match(/\S+/g).map((header) => `#include <${header}>`),
    'int main(void) {',
    ...claims.map(([expression]) => `printf("%lld\\n", (long long)(${expression}));`),
    '}',
  ].join('\n');
  const scratch = mkdtempSync(join(tmpdir(), 'udapl-abi-'));
  try {
    const probe = join(scratch, 'probe');
    const triplet = execFileSync('gcc', ['-print-multiarch'], { encoding: 'utf8' }).trim();
    const pmix = `-I/usr/lib/${triplet}/pmix2/include`;
    execFileSync('gcc', ['-x', 'c', pmix, '-o', probe, '-'], { input: source });
    const actual = execFileSync(probe, { encoding: 'utf8' }).split('\n').map(Number);
    return claims
      .map(([expression, ours], index) => ({ expression, ours, headers: actual[index] }))
      .filter(({ ours, headers }) => ours !== headers);
  } finally {
    rmSync(scratch, { recursive: true });
  }
}

const test = testWith('gcc', 'libibverbs-dev', 'librdmacm-dev', 'libibumad-dev', 'libpmix-dev');

test('every declared size, offset and constant matches the headers', (t) => {
  const expressions = declarations.map(([expression]) => expression);
  for (const sample of [
    'sizeof(struct ibv_wc)',
    'sizeof(struct umad_smp)',
    'RDMA_PS_TCP',
    'MAP_FIXED',
  ]) {
    t.true(expressions.includes(sample), sample);
  }
  t.deepEqual(mismatches(declarations), []);
  t.log(`${declarations.length} values compared`);
});

test('a wrong offset is caught', (t) => {
  const expression = 'offsetof(struct ibv_wc, status)';
  t.deepEqual(
    mismatches([
      ['IBV_QPT_RC', 2],
      [expression, 12],
    ]),
    [{ expression, ours: 12, headers: 8 }],
  );
});

test('every asynchronous event in the header is declared, and so translated', (t) => {
  const header = readFileSync('/usr/include/infiniband/verbs.h', 'utf8');
  const names = /enum ibv_event_type \{([^}]*)\}/.exec(header)[1].match(/IBV_EVENT_\w+/g);
  t.deepEqual(Object.keys(AsyncEventType), names);
});
