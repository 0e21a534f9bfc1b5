/** RDS as bytes, written apart from the product's own encoder. */

export const Flag = { map: 1, ackRequired: 2, retransmitted: 4 };

export function checksum(header) {
  let sum = 0;
  for (let at = 0; at < 48; at += 2) if (at !== 30) sum += header.readUInt16BE(at);
  while (sum > 0xffff) sum = (sum & 0xffff) + (sum >>> 16);
  return ~sum & 0xffff;
}

export function frame(fields, payload = Buffer.alloc(0)) {
  const { sequence = 0, ack = 0, length = payload.length, from = 0, to = 0 } = fields;
  const header = Buffer.alloc(48);
  header.writeBigUInt64BE(BigInt(sequence), 0);
  header.writeBigUInt64BE(BigInt(ack), 8);
  header.writeUInt32BE(length, 16);
  header.writeUInt16BE(from, 20);
  header.writeUInt16BE(to, 22);
  header[24] = fields.flags ?? 0;
  header[25] = fields.credits ?? 0;
  header.set(fields.extensions ?? [], 32);
  header.writeUInt16BE(fields.checksum ?? checksum(header), 30);
  return Buffer.concat([header, payload]);
}

export function fragments(fields, data) {
  return Array.from({ length: Math.ceil(data.length / 4096) || 1 }, (_, index) =>
    frame({ ...fields, length: data.length }, data.subarray(index * 4096, (index + 1) * 4096)),
  );
}

export const parse = (bytes) => ({
  sequence: Number(bytes.readBigUInt64BE(0)),
  ack: Number(bytes.readBigUInt64BE(8)),
  length: bytes.readUInt32BE(16),
  from: bytes.readUInt16BE(20),
  to: bytes.readUInt16BE(22),
  flags: bytes[24],
  credits: bytes[25],
  isSound: bytes.readUInt16BE(30) === checksum(bytes),
  payload: bytes.subarray(48),
});

/** Private data for IPv4, as Linux sends it. */
export function connectPrivate(
  source,
  destination,
  { version = [3, 1], minors = 3, credits = 0 } = {},
) {
  const bytes = Buffer.alloc(32);
  bytes.set([...source.split('.'), ...destination.split('.'), ...version].map(Number));
  bytes.writeUInt16BE(minors, 10);
  bytes.writeUInt32BE(credits, 24);
  return bytes;
}
