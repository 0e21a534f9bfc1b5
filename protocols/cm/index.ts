/** `udapl/cm`: rdma_cm's ids, with a promise for each step. docs/cm.md is its manual. */
import { checkPlatform } from '../../runtime/platform.js';
import { ConnectionId } from './connection-id.js';
import { DatagramId } from './datagram-id.js';
import { checkIdOptions, type IdOptions } from './options.js';

export { DatError } from '../../dat/index.js';
export type { CmId, Established, IdState } from './cm-id.js';
export type { CmAcceptOptions, CmConnectOptions, ConnectionId } from './connection-id.js';
export type { AnswerOptions, DatagramId, Service } from './datagram-id.js';
export type { CmEvent, FailureType, ListenEvent, RequestEvent, RouteInfo } from './events.js';
export type { BindOptions, DialOptions, IdOptions, ListenOptions } from './options.js';
export type { LocalSite } from './wildcard-binding.js';

/** `rdma_create_id`. The id opens nothing until a step needs it. */
export function createId(options?: IdOptions & { readonly portSpace?: 'tcp' }): ConnectionId;
export function createId(options: IdOptions & { readonly portSpace: 'udp' }): DatagramId;
export function createId(options: IdOptions): ConnectionId | DatagramId;
export function createId(options: IdOptions = {}): ConnectionId | DatagramId {
  const settings = checkIdOptions(options);
  checkPlatform();
  return settings.portSpace === 'tcp' ? new ConnectionId(settings) : new DatagramId(settings);
}
