/** A rank's side of PMI-1, by which it learns its place in a job and finds the other ranks. */
import type { Socket } from 'node:net';
import { DatError } from '../../../dat/index.js';
import {
  decodeText,
  encodeText,
  type Fields,
  formatLine,
  integerOf,
  LineReader,
  protocolError,
} from './lines.js';

export interface LauncherEvents {
  /** Only `udapl run` says this. Other launchers just kill the remaining ranks. */
  rankFailed(rank: number, cause: string): void;
  lost(error: DatError): void;
}

interface Question {
  readonly line: string;
  readonly answer: string;
  readonly resolve: (fields: Fields) => void;
  readonly reject: (error: DatError) => void;
}

export class PmiClient {
  /** Whether the launcher tells the other ranks of an abort, and gives them time to end. */
  announcesFailures = false;
  /** A launcher takes one question at a time: the first of these. */
  private readonly questions: Question[] = [];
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
        for (const fields of reader.read(chunk)) this.hear(fields);
      } catch (error) {
        this.lose(error as DatError);
      }
    });
    const gone = (cause?: unknown): void => {
      this.lose(new DatError('DAT_ABORT', 'The launcher has gone', { cause }));
    };
    socket.on('error', gone).on('end', gone);
  }

  async start(): Promise<void> {
    const greeting = await this.ask('init', 'response_to_init', {
      pmi_version: 1,
      pmi_subversion: 1,
    });
    this.announcesFailures = greeting.get('udapl') === '1';
    this.kvsname = (await this.ask('get_my_kvsname', 'my_kvsname')).get('kvsname') ?? '';
  }

  /** Other ranks can get the text after the next barrier. */
  async put(key: string, text: string): Promise<void> {
    await this.ask('put', 'put_result', { kvsname: this.kvsname, key, value: encodeText(text) });
  }

  async get(key: string): Promise<string> {
    const answer = await this.ask('get', 'get_result', { kvsname: this.kvsname, key });
    return decodeText(answer.get('value'));
  }

  async barrier(): Promise<void> {
    await this.ask('barrier_in', 'barrier_out');
  }

  async finalize(): Promise<void> {
    await this.ask('finalize', 'finalize_ack');
    this.socket.destroy();
  }

  /** Asks for the whole job to be ended because of `rank`. It works in a process that is exiting. */
  abort(exitcode: number, rank: number, cause: string): void {
    const why = this.announcesFailures ? { rank, cause: encodeText(cause) } : undefined;
    if (this.socket.writable) this.socket.write(formatLine('abort', { exitcode, ...why }));
  }

  /** Rejects what has been asked, and all that will be. The socket stays open for `abort`. */
  stop(error: DatError): void {
    this.error ??= error;
    for (const question of this.questions.splice(0)) question.reject(this.error);
    this.socket.unref();
  }

  private ask(
    cmd: string,
    answer: string,
    fields?: Record<string, string | number>,
  ): Promise<Fields> {
    if (this.error !== undefined) return Promise.reject(this.error);
    return new Promise((resolve, reject) => {
      const question = { line: formatLine(cmd, fields), answer, resolve, reject };
      if (this.questions.push(question) === 1) this.askNext();
    });
  }

  private askNext(): void {
    const question = this.questions.at(0);
    if (question === undefined) this.socket.unref();
    else this.socket.ref().write(question.line, 'latin1');
  }

  private hear(fields: Fields): void {
    if (this.error !== undefined) return;
    const cmd = fields.get('cmd');
    const rank = integerOf(fields.get('rank'));
    if (cmd === 'abort' && rank !== undefined) {
      this.events.rankFailed(rank, decodeText(fields.get('cause')));
      return;
    }
    const question = this.questions.at(0);
    if (question === undefined || cmd !== question.answer) {
      throw protocolError(`the launcher said ${JSON.stringify(cmd)} out of turn`);
    }
    this.questions.shift();
    if ((fields.get('rc') ?? '0') === '0') question.resolve(fields);
    else {
      const [asked] = question.line.split(/[ \n]/);
      const message = `The launcher refused ${asked}: ${JSON.stringify(fields.get('msg') ?? '')}`;
      question.reject(new DatError('DAT_DTO_ERR_BAD_RESPONSE', message));
    }
    if (cmd === 'finalize_ack') this.stop(new DatError('DAT_INVALID_STATE', 'PMI is finalized'));
    else this.askNext();
  }

  private lose(error: DatError): void {
    this.socket.destroy();
    if (this.error !== undefined) return;
    this.stop(error);
    this.events.lost(error);
  }
}
