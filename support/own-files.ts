/**
 * Finds modules and programs from where the library runs: the installed package, or an application's
 * bundle. No other module of the library may use `import.meta`, which a CommonJS bundle leaves empty.
 */
import { existsSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

const url = import.meta.url as string | undefined;
/** `dist/chunks/core.js`, or the bundle. */
const ownPath = url === undefined ? __filename : fileURLToPath(url);

/** Loads a module on first use. Bundlers do not follow it. */
export const requireLazily = createRequire(ownPath);

/** Returns the path of a program in `dist/`, or `undefined` in a bundle, which has none of them. */
export function findProgram(program: string): string | undefined {
  const path = join(ownPath, '../..', program);
  return ownPath.endsWith('/dist/chunks/core.js') && existsSync(path) ? path : undefined;
}
