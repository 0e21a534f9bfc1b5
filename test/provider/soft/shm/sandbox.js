/** Makes a system call fail in this process, as a container's seccomp profile does. */
import koffi from 'koffi';

const NUMBERS = {
  x64: { process_vm_readv: 310, memfd_create: 319 },
  arm64: { process_vm_readv: 270, memfd_create: 279 },
}[process.arch];

const PR_SET_SECCOMP = 22;
const PR_SET_NO_NEW_PRIVS = 38;
const SECCOMP_MODE_FILTER = 2;
const Bpf = { loadWord: 0x20, jumpIfEqual: 0x15, return: 0x06 };
const FAIL_WITH_EPERM = 0x00050001;
const ALLOW = 0x7fff0000;

export function forbid(call) {
  const prctl = koffi.load(null).func('int prctl(int, long, void *, long, long)');
  const skipOneUnlessEqual = Bpf.jumpIfEqual | (1 << 24);
  const instructions = [
    [Bpf.loadWord, 0],
    [skipOneUnlessEqual, NUMBERS[call]],
    [Bpf.return, FAIL_WITH_EPERM],
    [Bpf.return, ALLOW],
  ];
  const filter = Uint32Array.from(instructions.flat());
  const program = BigUint64Array.of(BigInt(instructions.length), koffi.address(filter));
  const installed =
    prctl(PR_SET_NO_NEW_PRIVS, 1, null, 0, 0) === 0 &&
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0) === 0;
  if (!installed) throw new Error(`seccomp failed with errno ${koffi.errno()}`);
}
