/** The build names each file by a relative path with forward slashes, on Windows too. */
import path from 'node:path';

export const withSlashes = (file) => file.replaceAll(path.sep, '/');

export const relative = (from, to) => withSlashes(path.relative(from, to));
