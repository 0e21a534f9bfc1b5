/** Makes a system call fail in this process, as a container's seccomp profile does. */
import koffi from 'koffi';

const NUMBERS = {
  x64: { process_vm_readv: 310, memfd_create: 319 },
  arm64: { process_vm_readv: 270, memfd_create: 279 },
}[process.arch];

const [PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER] = [22, 38, 2];
const [LOAD_WORD, JUMP_IF_EQUAL, RETURN] = [0x20, 0x15, 0x06];
const [FAIL_WITH_EPERM, ALLOW] = [0x00050001, 0x7fff0000];

export function forbid(call) {
  const prctl = koffi.load(null).func('int prctl(int, long, void *, long, long)');
  const skipOneUnlessEqual = JUMP_IF_EQUAL | (1 << 24);
  const filter = Uint32Array.of(
    ...[LOAD_WORD, 0],
    ...[skipOneUnlessEqual, NUMBERS[call]],
    ...[RETURN, FAIL_WITH_EPERM],
    ...[RETURN, ALLOW],
  );
  const program = BigUint64Array.of(BigInt(filter.length / 2), koffi.address(filter));
  const installed =
    prctl(PR_SET_NO_NEW_PRIVS, 1, null, 0, 0) === 0 &&
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0) === 0;
  if (!installed) throw new Error(`seccomp failed with errno ${koffi.errno()}`);
}
