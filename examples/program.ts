/** Helpers for the examples that take flags. */
import { type InterfaceAdapter, openAdapter } from 'udapl';

/** Runs a program, closes the adapters that it opened, and turns a failure into exit status 1. */
export async function runProgram(
  name: string,
  main: (open: typeof openAdapter) => Promise<void>,
): Promise<void> {
  const adapters: InterfaceAdapter[] = [];
  try {
    await main((...args) => {
      const adapter = openAdapter(...args);
      adapters.push(adapter);
      return adapter;
    });
  } catch (error) {
    console.error(`${name}: ${(error as Error).message}`);
    process.exitCode = 1;
  } finally {
    for (const adapter of adapters) adapter.close();
  }
}

export function integer(flag: string, text: string, min: number, max: number): number {
  const value = /^\d+$/.test(text) ? Number(text) : NaN;
  if (value >= min && value <= max) return value;
  throw new Error(`${flag} must be a whole number from ${min} to ${max}`);
}

/**
 * Decodes a C string from a peer, replacing all but printable ASCII so that it is safe to print.
 */
export function peerText(bytes: Uint8Array): string {
  const [text] = Buffer.from(bytes).toString('latin1').split('\0', 1);
  return text.replace(/[^ -~]/g, '?');
}
