/** The client of PMI-1, the launcher's interface: a key-value store, a barrier and abort. */
import type { Socket } from 'node:net';
import { DatError } from '../../../dat/index.js';
import { type LauncherEvents, launcherGone } from '../launch/launcher.js';
import {
  decodeText,
  encodeText,
  type Fields,
  formatLine,
  integerOf,
  LineReader,
  protocolError,
} from './lines.js';

/**
 * A long text is stored in pieces, under `KEY`, `KEY.1` and so on. With this much in each, a whole
 * line fits in the 1024 bytes that MPICH allows. All but the last end in `MORE`.
 */
const PIECE_LENGTH = 800;
const MORE = '.';

const pieceKey = (key: string, index: number): string => (index === 0 ? key : `${key}.${index}`);

interface PmiRequest {
  readonly line: string;
  /** The `cmd` that the response must have. */
  readonly response: string;
  readonly resolve: (fields: Fields) => void;
  readonly reject: (error: DatError) => void;
}

export class PmiClient {
  /** Whether the launcher tells the other ranks of an abort, and gives them time to end. */
  announcesFailures = false;
  /** The unanswered requests. PMI allows one at a time, so only the first has been sent. */
  private readonly requests: PmiRequest[] = [];
  private error: DatError | undefined = undefined;
  private kvsname = '';

  constructor(
    private readonly socket: Socket,
    private readonly events: LauncherEvents,
  ) {
    const reader = new LineReader();
    socket.unref();
    socket.on('data', (chunk) => {
      try {
        for (const fields of reader.read(chunk)) this.handle(fields);
      } catch (error) {
        this.lose(error as DatError);
      }
    });
    const gone = (cause?: unknown): void => this.lose(launcherGone(cause));
    socket.on('error', gone).on('end', gone);
  }

  async start(): Promise<void> {
    const greeting = await this.request('init', 'response_to_init', {
      pmi_version: 1,
      pmi_subversion: 1,
    });
    this.announcesFailures = greeting.get('udapl') === '1';
    this.kvsname = (await this.request('get_my_kvsname', 'my_kvsname')).get('kvsname') ?? '';
  }

  /** Stores a value, which other ranks can `get` after the next barrier. */
  async put(key: string, text: string): Promise<void> {
    const { kvsname } = this;
    let rest = Buffer.from(text).toString('base64url');
    for (let index = 0; index === 0 || rest !== ''; index++) {
      const value = rest.length > PIECE_LENGTH ? rest.slice(0, PIECE_LENGTH) + MORE : rest;
      rest = rest.slice(PIECE_LENGTH);
      await this.request('put', 'put_result', { kvsname, key: pieceKey(key, index), value });
    }
  }

  async get(key: string): Promise<string> {
    const { kvsname } = this;
    let encoded = '';
    for (let index = 0; ; index++) {
      const fields = await this.request('get', 'get_result', {
        kvsname,
        key: pieceKey(key, index),
      });
      const piece = fields.get('value') ?? '';
      if (!piece.endsWith(MORE)) return decodeText(encoded + piece);
      encoded += piece.slice(0, -MORE.length);
    }
  }

  async barrier(): Promise<void> {
    await this.request('barrier_in', 'barrier_out');
  }

  async finalize(): Promise<void> {
    await this.request('finalize', 'finalize_ack');
    this.socket.destroy();
  }

  /** Asks the launcher to end the job because `rank` failed. It works in an `exit` handler too. */
  abort(exitcode: number, rank: number, cause: string): void {
    const details = this.announcesFailures ? { rank, cause: encodeText(cause) } : undefined;
    if (this.socket.writable) this.socket.write(formatLine('abort', { exitcode, ...details }));
  }

  /** Rejects every pending and later request. The socket stays open for `abort`. */
  stop(error: DatError): void {
    this.error ??= error;
    for (const request of this.requests.splice(0)) request.reject(this.error);
    this.socket.unref();
  }

  private request(
    cmd: string,
    response: string,
    fields?: Record<string, string | number>,
  ): Promise<Fields> {
    if (this.error !== undefined) return Promise.reject(this.error);
    return new Promise((resolve, reject) => {
      const request = { line: formatLine(cmd, fields), response, resolve, reject };
      if (this.requests.push(request) === 1) this.sendNext();
    });
  }

  private sendNext(): void {
    const request = this.requests.at(0);
    if (request === undefined) this.socket.unref();
    else this.socket.ref().write(request.line, 'latin1');
  }

  private handle(fields: Fields): void {
    if (this.error !== undefined) return;
    const cmd = fields.get('cmd');
    const rank = integerOf(fields.get('rank'));
    if (cmd === 'abort' && rank !== undefined) {
      this.events.rankFailed(rank, decodeText(fields.get('cause')));
      return;
    }
    const request = this.requests.at(0);
    if (request === undefined || cmd !== request.response) {
      throw protocolError(`the launcher said ${JSON.stringify(cmd)} out of turn`);
    }
    this.requests.shift();
    if ((fields.get('rc') ?? '0') === '0') request.resolve(fields);
    else {
      const [command] = request.line.split(/[ \n]/);
      const message = `The launcher refused ${command}: ${JSON.stringify(fields.get('msg') ?? '')}`;
      request.reject(new DatError('DAT_DTO_ERR_BAD_RESPONSE', message));
    }
    if (cmd === 'finalize_ack') this.stop(new DatError('DAT_INVALID_STATE', 'PMI is finalized'));
    else this.sendNext();
  }

  private lose(error: DatError): void {
    this.socket.destroy();
    if (this.error !== undefined) return;
    this.stop(error);
    this.events.lost(error);
  }
}
