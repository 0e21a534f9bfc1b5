/** Reads /sys and /proc, where any file may be missing. */
import { readdirSync, readFileSync } from 'node:fs';

/** Reads a small text file; empty if it cannot be read. */
export function readSystemFile(path: string): string {
  try {
    return readFileSync(path, 'latin1').trim();
  } catch {
    return '';
  }
}

export function listSystemFolder(path: string): string[] {
  try {
    return readdirSync(path).sort();
  } catch {
    return [];
  }
}
