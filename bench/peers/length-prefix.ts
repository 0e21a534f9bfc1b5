/** Messages on a byte stream, each after its length in four bytes. */
export const PREFIX = 4;

/** Cuts chunks into messages. One that spans chunks is put together in memory from `allocate`. */
export function parser(
  allocate: (length: number) => Buffer,
  emit: (message: Uint8Array) => void,
): (chunk: Buffer, end: number) => void {
  const prefix = Buffer.alloc(PREFIX);
  let partial: Buffer | undefined;
  let filled = 0;
  return (chunk, end) => {
    for (let at = 0; at < end;) {
      if (partial === undefined && end - at >= PREFIX) {
        const length = chunk.readUInt32LE(at);
        at += PREFIX;
        if (at + length <= end) {
          emit(new Uint8Array(chunk.buffer, chunk.byteOffset + at, length));
          at += length;
          continue;
        }
        partial = allocate(length);
      }
      partial ??= prefix;
      const copied = chunk.copy(partial, filled, at, end);
      at += copied;
      if ((filled += copied) < partial.length) return;
      filled = 0;
      if (partial === prefix) {
        partial = allocate(prefix.readUInt32LE());
        if (partial.length > 0) continue;
      }
      emit(partial);
      partial = undefined;
    }
  };
}
