/** A memory region: an `ibv_mr`. */
import { pageSize, viewAt } from '../../ffi/memory/memory.js';
import { destroy, own } from '../../ffi/ownership.js';
import { ibvMr } from '../../ffi/rdma/verbs-structs.js';
import { Ibv, verbs } from '../../ffi/rdma/verbs.js';
import { DatError, toDatError } from '../../support/errors.js';
import { SystemError } from '../../support/system-error.js';
import { readSystemFile } from '../../support/system-files.js';
import type { AdapterAttributes } from '../attributes.js';
import type { RegisterOptions } from '../contract.js';
import { Access, type Memory, type Registration } from '../work.js';
import { created } from './calls.js';

const NO_BYTES = new Uint8Array(0);

export function accessFlags(access: number): number {
  return (
    (access & Access.localWrite ? Ibv.IBV_ACCESS_LOCAL_WRITE : 0) |
    (access & Access.remoteWrite ? Ibv.IBV_ACCESS_REMOTE_WRITE : 0) |
    (access & Access.remoteRead ? Ibv.IBV_ACCESS_REMOTE_READ : 0) |
    (access & Access.remoteAtomic ? Ibv.IBV_ACCESS_REMOTE_ATOMIC : 0)
  );
}

export class VerbsRegistration implements Registration {
  readonly handle: number;
  readonly localAddress: number;
  readonly localKey: number;
  readonly remoteAddress: number;
  readonly remoteKey: number;
  /**
   * The region's bytes, or an empty view if they must not be sent inline. For an inline send the
   * driver dereferences the SGE's address, which is only an offset in a zero-based region, and
   * dangles once the buffer is detached.
   */
  readonly inlineSource: Uint8Array;
  private closed = false;

  constructor(
    attributes: AdapterAttributes,
    domain: number,
    readonly memory: Memory,
    { access, zeroBased }: RegisterOptions,
  ) {
    if (zeroBased) checkZeroBased(attributes);
    const flags = accessFlags(access) | (attributes.windows ? Ibv.IBV_ACCESS_MW_BIND : 0);
    // The iova must have the same page offset as the address, so 0 is the start of the first page.
    const base = zeroBased ? memory.address % pageSize() : memory.address;
    try {
      const region = verbs().ibv_reg_mr_iova2(domain, memory.address, memory.length, base, flags);
      this.handle = created('registration', 'ibv_reg_mr', region);
    } catch (error) {
      throw explain(memory.length, error);
    }
    const region = viewAt(this.handle, ibvMr.size);
    this.localAddress = base;
    this.localKey = region.getInt32(ibvMr.at.lkey, true);
    this.remoteAddress = base;
    this.remoteKey = region.getInt32(ibvMr.at.rkey, true);
    this.inlineSource = zeroBased ? NO_BYTES : memory.bytes;
  }

  close(): void {
    if (this.closed) return;
    const result = destroy('registration', this.handle) as number;
    this.closed = result === 0;
    if (this.closed) return;
    // The region is still registered and peers can reach it, so the caller must not free its
    // memory.
    own('registration', this.handle);
    throw toDatError('deregister memory', new SystemError('ibv_dereg_mr', result));
  }
}

function checkZeroBased({ name, zeroBasedRegions }: AdapterAttributes): void {
  if (!zeroBasedRegions) {
    throw new DatError('DAT_MODEL_NOT_SUPPORTED', `${name} has no zero-based regions`);
  }
}

/** Explains a failed registration: ENOMEM above `RLIMIT_MEMLOCK`, and EPERM if that limit is 0. */
function explain(length: number, cause: unknown): DatError {
  const limit = /^Max locked memory\s+(\d+)/m.exec(readSystemFile('/proc/self/limits'))?.[1];
  const refused = cause instanceof SystemError && ['ENOMEM', 'EPERM'].includes(cause.code);
  if (!refused || limit === undefined) return toDatError(`register ${length} bytes`, cause);
  const pinned = /^VmPin:\s+(\d+)/m.exec(readSystemFile('/proc/self/status'))?.[1] ?? 0;
  return new DatError(
    'DAT_INSUFFICIENT_RESOURCES',
    `Could not register ${length} bytes: this process may lock ${limit} bytes of memory ` +
      `(ulimit -l ${Number(limit) / 1024}), of which ${Number(pinned) * 1024} are in use. ` +
      'Raise the limit with "ulimit -l unlimited", memlock in /etc/security/limits.conf, ' +
      'LimitMEMLOCK=infinity in a systemd unit, or "docker run --ulimit memlock=-1"',
    { cause },
  );
}
