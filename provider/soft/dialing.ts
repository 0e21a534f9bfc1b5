/** What every link does alike when it connects. */
import type { ConnectionEnd } from '../../support/connection-end.js';
import type { DialParameters } from '../../support/connection-options.js';
import { SystemError } from '../../support/system-error.js';
import type { SocketAddress } from '../attributes.js';

const THIS_HOST = ['127.0.0.1', '::1'];
const REFUSALS = new Set(['ECONNREFUSED', 'ECONNRESET', 'EPIPE']);

export function dialFailure(cause: unknown): ConnectionEnd {
  const { message } = cause as Error;
  if (!(cause instanceof SystemError)) return { reason: 'non-peer-rejected', detail: message };
  const detail = cause.code === 'ECONNREFUSED' ? 'nobody is listening there' : message;
  return { reason: REFUSALS.has(cause.code) ? 'non-peer-rejected' : 'unreachable', detail, cause };
}

/**
 * Where to try next if nobody listens at `remote`. Loopback means this host, where a listener with
 * no address of its own has the adapter's. But a caller that names its own address tells hosts
 * apart by theirs, and must not reach itself.
 */
export function secondChoice(
  remote: SocketAddress,
  adapterAddress: string,
  { localAddress }: DialParameters,
): SocketAddress | undefined {
  const meansThisHost = THIS_HOST.includes(remote.address) && localAddress === undefined;
  if (!meansThisHost || remote.address === adapterAddress) return undefined;
  return { address: adapterAddress, port: remote.port };
}
