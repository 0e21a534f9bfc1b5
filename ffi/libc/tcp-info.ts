/** Reads `TCP_INFO`, to tell whether a peer's host has stopped answering. */
import { array, constants, struct, u32, u8 } from '../layout.js';
import { libc } from './libc.js';
import { IPPROTO_TCP } from './socket-options.js';

const C = constants({ TCP_INFO: 11 });

const tcpInfo = struct(
  'struct tcp_info',
  {
    _states: array(u8, 2),
    tcpi_retransmits: u8,
    tcpi_probes: u8,
    _others: array(u32, 13),
    tcpi_last_ack_recv: u32,
  },
  { prefix: true },
);

export interface Silence {
  /** The time since the last acknowledgement arrived. */
  readonly milliseconds: number;
  /** How many keep-alive or zero-window probes are unanswered. */
  readonly probes: number;
  /** How many retransmissions in a row are unanswered. */
  readonly retransmissions: number;
}

/** Returns how long a TCP socket's peer has been silent, or all zeros if `getsockopt` fails. */
export function silenceOf(socket: number): Silence {
  const bytes = Buffer.alloc(tcpInfo.size);
  libc().getsockopt(socket, IPPROTO_TCP, C.TCP_INFO, bytes, Int32Array.of(bytes.length));
  return {
    milliseconds: bytes.readUInt32LE(tcpInfo.at.tcpi_last_ack_recv),
    probes: bytes[tcpInfo.at.tcpi_probes],
    retransmissions: bytes[tcpInfo.at.tcpi_retransmits],
  };
}
