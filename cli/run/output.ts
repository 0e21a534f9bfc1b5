import { Transform } from 'node:stream';

const NEWLINE = 0x0a;
/** A longer line is broken, so that a rank which never ends one cannot fill the memory. */
const MAX_LINE = 1 << 20;

/** Passes on whole lines only, each behind a prefix, so that those of two ranks never mix. */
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
