/** A preload that makes Node pose as the system in `PRETEND`, such as "win32 x64". */
import { register } from 'node:module';

const [platform, arch] = process.env.PRETEND.split(' ');
Object.defineProperties(process, { platform: { value: platform }, arch: { value: arch } });

const asUrl = (source) => `data:text/javascript,${encodeURIComponent(source)}`;

// `os.constants` cannot be changed, so the package gets another `node:os`.
const WINDOWS_OS = `
  import os from 'node:os';
  export * from 'node:os';
  const { EDQUOT, EMULTIHOP, ESTALE, ...errno } = os.constants.errno;
  export const constants = {
    errno: { ...errno, EADDRINUSE: 100, ECONNREFUSED: 107, EWOULDBLOCK: 140, WSAEINTR: 10004 },
    signals: { SIGHUP: 1, SIGINT: 2, SIGILL: 4, SIGABRT: 22, SIGFPE: 8, SIGKILL: 9, SIGSEGV: 11,
      SIGTERM: 15, SIGBREAK: 21, SIGWINCH: 28 },
    dlopen: {},
    priority: os.constants.priority,
  };`;
const HOOKS = `
  export const resolve = (specifier, context, next) =>
    specifier === 'node:os' && context.parentURL.includes('/node_modules/udapl/')
      ? { url: ${JSON.stringify(asUrl(WINDOWS_OS))}, shortCircuit: true }
      : next(specifier, context);`;

if (platform === 'win32') {
  for (const name of ['getuid', 'geteuid', 'getgid', 'getegid']) delete process[name];
  register(asUrl(HOOKS));
}
