import { EPOLLIN, EPOLLOUT } from '../../../ffi/libc/epoll.js';
import { familyOf } from '../../../ffi/libc/socket-address.js';
import {
  allowAddressReuse,
  disableNagle,
  setTypeOfService,
} from '../../../ffi/libc/socket-options.js';
import { bindSocket, openStreamSocket, startConnect } from '../../../ffi/libc/socket.js';
import type { Scratch } from '../../../ffi/memory/memory.js';
import type { ConnectionEnd } from '../../../support/connection-end.js';
import type { DialParameters } from '../../../support/connection-options.js';
import type { SocketAddress } from '../../attributes.js';
import type { Watched } from '../../sockets/descriptor-set.js';
import { dialFailure } from '../../sockets/dial-failure.js';
import { fallbackAddress } from '../dialing.js';
import type { Connection } from '../link.js';
import type { SoftQueuePair } from '../queue-pair.js';
import { defaultSource } from '../source.js';
import type { TcpLink } from './link.js';
import { encodeMpa, type MpaFrame, MpaReader, requestFor, sendMpa, negotiate } from './mpa.js';

/**
 * The MPA initiator: connects, sends the request and reads the reply. Afterwards it forwards every
 * call to the connection.
 */
export class Dialer implements Connection, Watched {
  private readonly request: MpaFrame;
  private readonly encoded: Scratch;
  private socket: number | undefined = undefined;
  /** Set once the MPA request has been sent. */
  private reader: MpaReader | undefined = undefined;
  private connection: Connection | undefined = undefined;

  constructor(
    private readonly link: TcpLink,
    private readonly queuePair: SoftQueuePair,
    private remote: SocketAddress,
    privateData: Uint8Array,
    private readonly parameters: DialParameters,
  ) {
    this.request = requestFor(link.options, queuePair.options, privateData);
    this.encoded = encodeMpa('request', this.request);
    this.dial();
  }

  get isUnanswered(): boolean {
    return this.socket !== undefined && this.reader === undefined;
  }

  ready(): void {
    const { socket } = this;
    if (socket === undefined) return;
    try {
      if (this.reader === undefined) {
        if (!sendMpa(socket, this.encoded)) return;
        this.reader = new MpaReader('reply');
        this.link.host.descriptors.watch(socket, EPOLLIN, this);
      }
      const reply = this.reader.read(socket);
      if (reply !== undefined) this.handleReply(socket, reply);
    } catch (error) {
      this.fail(error);
    }
  }

  submit(): void {
    this.connection?.submit();
  }

  disconnect(): void {
    if (this.connection !== undefined) this.connection.disconnect();
    else this.abort({ reason: 'disconnected', detail: 'this side disconnected' });
  }

  close(): void {
    this.connection?.close();
    if (this.socket !== undefined) this.link.host.descriptors.release(this.socket);
    this.socket = undefined;
  }

  abort(end: ConnectionEnd): void {
    this.connection?.abort(end);
    this.close();
    this.queuePair.ended(end);
  }

  private dial(): void {
    const { link, remote } = this;
    const { typeOfService } = this.parameters;
    const family = familyOf(remote.address);
    try {
      this.socket = openStreamSocket(family, (socket) => {
        disableNagle(socket);
        if (typeOfService !== undefined) setTypeOfService(socket, family, typeOfService);
        this.bindSource(socket);
        startConnect(socket, remote);
      });
      link.host.descriptors.watch(this.socket, EPOLLOUT, this);
    } catch (error) {
      this.fail(error);
      return;
    }
    this.ready();
  }

  private bindSource(socket: number): void {
    const { heldPort } = this.queuePair;
    const address =
      this.parameters.localAddress ??
      defaultSource(this.link.host.options, this.remote.address) ??
      heldPort?.local.address;
    if (address === undefined) return;
    // The reserved port passes to this socket: the socket that held it closes before the bind.
    if (heldPort !== undefined) allowAddressReuse(socket);
    heldPort?.close();
    bindSocket(socket, { address, port: heldPort?.local.port ?? 0 });
  }

  private handleReply(socket: number, reply: MpaFrame): void {
    const { privateData } = reply;
    if (reply.rejected) {
      const detail = 'the peer rejected the connection';
      this.abort({ reason: 'peer-rejected', detail, privateData });
      return;
    }
    if (reply.markers) throw new Error('the peer needs MPA markers, which are not supported');
    const negotiated = negotiate(this.request, reply, true, this.queuePair.options);
    const connection = this.link.createConnection(this.queuePair, socket, negotiated, privateData);
    this.socket = undefined;
    this.connection = connection;
    connection.start(this.parameters.keepAlive);
  }

  private fail(error: unknown): void {
    const next = fallbackAddress(this.remote, this.link.host.address, this.parameters);
    if (this.reader === undefined && next !== undefined) {
      this.close();
      this.remote = next;
      this.dial();
    } else {
      this.abort(dialFailure(error));
    }
  }
}
