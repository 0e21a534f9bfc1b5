/** The launcher's side of PMI-1: a key-value store and a barrier, for the ranks of one job. */
import type { Duplex } from 'node:stream';
import {
  decodeText,
  encodeText,
  type Fields,
  formatLine,
  integerOf,
  LineReader,
  MAX_KEY,
  MAX_VALUE,
} from '../../protocols/mpi/pmi/lines.js';

const KVS_NAME = 'udapl';
const MAX_KVS_NAME = 256;
const MAX_KEYS_PER_RANK = 1024;

type Answer = Parameters<typeof formatLine>;

interface Client {
  readonly rank: number;
  readonly socket: Duplex;
  state: 'uninitialized' | 'initialized' | 'finalized';
  keys: number;
}

/** `cause` continues a sentence that starts with "rank 2". `status` is the job's exit status. */
export type OnFailure = (rank: number, cause: string, status: number) => void;

export class PmiServer {
  private readonly clients = new Map<number, Client>();
  private readonly store = new Map<string, string>();
  private readonly atBarrier = new Set<Client>();
  private firstToLeave: number | undefined = undefined;

  constructor(
    private readonly size: number,
    private readonly onFailure: OnFailure,
  ) {
    // MPICH's own programs read this to learn that all the ranks share one host.
    this.store.set('PMI_process_mapping', `(vector,(0,1,${size}))`);
  }

  serve(rank: number, socket: Duplex): void {
    const client: Client = { rank, socket, state: 'uninitialized', keys: 0 };
    const reader = new LineReader();
    this.clients.set(rank, client);
    // The launcher detects a rank's end from the exit of its process, not from this socket.
    socket.on('error', () => socket.destroy());
    socket.on('drain', () => socket.resume());
    socket.on('data', (chunk: Buffer) => {
      try {
        for (const fields of reader.read(chunk)) {
          const answer = this.answer(client, fields);
          if (answer !== undefined && !socket.write(formatLine(...answer), 'latin1'))
            socket.pause();
        }
      } catch (error) {
        socket.destroy();
        this.onFailure(rank, `misused its PMI socket (${(error as Error).message})`, 1);
      }
    });
  }

  isFinalized(rank: number): boolean {
    return this.clients.get(rank)?.state === 'finalized';
  }

  /**
   * Records that a rank exited with status 0. That still fails the job if others will wait for it.
   */
  left(rank: number): void {
    if (this.clients.get(rank)?.state === 'initialized') {
      this.onFailure(rank, 'exited without calling finalize()', 1);
    }
    this.firstToLeave ??= rank;
    this.checkBarrier();
  }

  /** Tells the other ranks which rank failed. This is our only extension of PMI-1. */
  announceFailure(rank: number, cause: string): void {
    const line = formatLine('abort', { rank, cause: encodeText(cause) });
    for (const { socket, state } of this.clients.values()) {
      if (state !== 'finalized' && socket.writable) socket.write(line);
    }
  }

  private answer(client: Client, fields: Fields): Answer | undefined {
    const cmd = fields.get('cmd');
    switch (cmd) {
      case 'init': {
        const rc = fields.get('pmi_version') === '1' ? 0 : -1;
        client.state = 'initialized';
        return ['response_to_init', { pmi_version: 1, pmi_subversion: 1, rc, udapl: 1 }];
      }
      case 'get_maxes':
        return ['maxes', { kvsname_max: MAX_KVS_NAME, keylen_max: MAX_KEY, vallen_max: MAX_VALUE }];
      case 'get_appnum':
        return ['appnum', { appnum: 0 }];
      case 'get_universe_size':
        return ['universe_size', { size: this.size }];
      case 'get_my_kvsname':
        return ['my_kvsname', { kvsname: KVS_NAME }];
      case 'put':
        return ['put_result', this.put(client, fields.get('key'), fields.get('value'))];
      case 'get': {
        const value = this.store.get(fields.get('key') ?? '');
        if (value !== undefined) return ['get_result', { rc: 0, msg: 'success', value }];
        return ['get_result', { rc: -1, msg: 'key_not_found', value: 'unknown' }];
      }
      case 'barrier_in':
        this.atBarrier.add(client);
        this.checkBarrier();
        return undefined;
      case 'finalize':
        client.state = 'finalized';
        return ['finalize_ack'];
      case 'abort': {
        const code = integerOf(fields.get('exitcode')) ?? 1;
        const status = code === 0 ? 0 : code & 0xff || 1;
        const named = this.clients.get(integerOf(fields.get('rank')) ?? -1) ?? client;
        const cause = decodeText(fields.get('cause')) || 'aborted';
        this.onFailure(named.rank, cause, status);
        return undefined;
      }
      default:
        throw new Error(`The command ${JSON.stringify(cmd)} is not served`);
    }
  }

  private put(client: Client, key = '', value = ''): { rc: number; msg: string } {
    if (key === '' || key.length > MAX_KEY) return { rc: -1, msg: 'invalid_key' };
    if (value.length > MAX_VALUE) return { rc: -1, msg: 'value_too_long' };
    if (this.store.has(key)) return { rc: -1, msg: 'duplicate_key' };
    if (client.keys === MAX_KEYS_PER_RANK) return { rc: -1, msg: 'too_many_keys' };
    client.keys++;
    this.store.set(key, value);
    return { rc: 0, msg: 'success' };
  }

  private checkBarrier(): void {
    if (this.atBarrier.size === this.size) {
      const waiting = [...this.atBarrier];
      this.atBarrier.clear();
      for (const { socket } of waiting) socket.write(formatLine('barrier_out'));
    } else if (this.atBarrier.size > 0 && this.firstToLeave !== undefined) {
      this.onFailure(this.firstToLeave, 'exited while other ranks were waiting for it', 1);
    }
  }
}
