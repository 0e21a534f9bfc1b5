import { Transform } from 'node:stream';

const NEWLINE = 0x0a;
/** A longer line is split, which bounds the memory for a rank that never prints a newline. */
const MAX_LINE = 1 << 20;

/** Emits only whole lines, each with a prefix, so that two ranks' output never mixes in a line. */
export function prefixLines(text: string): Transform {
  const prefix = Buffer.from(text);
  let held: Buffer[] = [];
  let heldLength = 0;
  const takeLine = (end: Buffer): Buffer => {
    const line = Buffer.concat([prefix, ...held, end]);
    held = [];
    heldLength = 0;
    return line;
  };
  const breakLine = (): Buffer => takeLine(Buffer.of(NEWLINE));
  return new Transform({
    transform(chunk: Buffer, _encoding, done) {
      const parts = [];
      let start = 0;
      for (let end; (end = chunk.indexOf(NEWLINE, start) + 1) > 0; start = end) {
        parts.push(takeLine(chunk.subarray(start, end)));
      }
      if (start < chunk.length) held.push(chunk.subarray(start));
      heldLength += chunk.length - start;
      if (heldLength > MAX_LINE) parts.push(breakLine());
      done(null, Buffer.concat(parts));
    },
    flush(done) {
      done(null, heldLength > 0 ? breakLine() : undefined);
    },
  });
}
