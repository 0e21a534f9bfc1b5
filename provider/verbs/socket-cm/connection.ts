/**
 * The socket manager's state machine for one RC queue pair. Any state can also go straight to `ended`.
 *
 *            connect()           TCP is up        reply           disconnect()
 *     idle --+--> dialing -------------> requesting --+--> connected --+--> disconnecting --+--> ended
 *            +--> accepting --------------------------+                +--> draining -------+
 *            accept()                               RTU           the peer disconnects
 *
 * On RoCE, `accept()` and the reply each wait for `findNeighbour` before they go on.
 * The socket stays open and silent while connected: any input, or its end, is a disconnect.
 */
import { EPOLLIN, EPOLLOUT } from '../../../ffi/libc/epoll.js';
import { discardInput, localAddressOf, WOULD_BLOCK } from '../../../ffi/libc/socket.js';
import type { Alarm } from '../../../runtime/alarms.js';
import { NO_BYTES } from '../../../support/arguments.js';
import type { ConnectionEnd } from '../../../support/connection-end.js';
import type { ConnectionParameters, DialParameters } from '../../../support/connection-options.js';
import { DatError } from '../../../support/errors.js';
import { SystemError } from '../../../support/system-error.js';
import type { SocketAddress } from '../../attributes.js';
import type { IncomingConnection, QueuePairOptions } from '../../contract.js';
import type { Resolver } from '../../routes.js';
import type { Watched } from '../../sockets/descriptor-set.js';
import { dialFailure } from '../../sockets/dial-failure.js';
import { downcast } from '../calls.js';
import type { CmId } from '../cm.js';
import {
  connectionInfoOf,
  type ConnectionOwner,
  DISCONNECT_TIMEOUT_MS,
  type ManagedConnection,
  WE_DISCONNECTED,
} from '../manager.js';
import type { NativeQueuePair } from '../native-queue-pair.js';
import { RequestDrain } from '../request-drain.js';
import type { Host } from './host.js';
import { SocketRequest } from './listener.js';
import { agree, makeReply, makeRequest, type OwnOffer, type Side } from './negotiation.js';
import { findNeighbour } from './neighbour.js';
import { SocketResolver } from './resolver.js';
import { dial, type Ends, endsOf, MessageReader, sendMessage } from './socket.js';
import {
  decodeAnswer,
  DISCONNECT,
  encodeOffer,
  encodeReject,
  isReady,
  type Offer,
  READY,
} from './wire.js';

type State =
  | 'idle'
  | 'dialing'
  | 'requesting'
  | 'accepting'
  | 'connected'
  | 'disconnecting'
  | 'draining'
  | 'ended';

/** What a connection keeps from `connect` or `accept` on. */
interface Handshake {
  readonly side: Side;
  readonly own: OwnOffer;
  /** Our request or reply. */
  readonly message: Uint8Array;
  readonly reader: MessageReader;
}

export type QueuePairControl = Pick<NativeQueuePair, 'number' | 'failed' | 'openPath' | 'stop'>;

export class SocketConnection implements ManagedConnection, Watched {
  private state: State = 'idle';
  private socket: number | undefined;
  private handshake: Handshake | undefined;
  private ends: Ends | undefined;
  private readsOut = 0;
  /** What to send before closing, so that the peer need not guess from the end of the stream. */
  private lastMessage: Uint8Array | undefined;
  private deadline: Alarm | undefined;
  private lookup: CmId | undefined;

  constructor(
    private readonly host: Host,
    private readonly queuePair: QueuePairControl,
    private readonly options: Pick<QueuePairOptions, 'maxReadsIn' | 'maxReadsOut'>,
    private readonly owner: ConnectionOwner,
  ) {}

  get isUnanswered(): boolean {
    return this.state === 'dialing';
  }

  connect(
    remote: SocketAddress,
    privateData: Uint8Array,
    given: DialParameters,
    resolver: Resolver | undefined,
  ): void {
    if (this.state !== 'idle') return;
    const parameters = {
      ...given,
      ...(resolver && downcast(resolver, SocketResolver).takeRoute()),
    };
    this.state = 'dialing';
    this.step(() => {
      const socket = (this.socket = dial(this.host.profile, remote, parameters));
      const side = this.sideWith(parameters);
      const sender = localAddressOf(socket);
      const own = makeRequest(side, sender.address);
      const message = encodeOffer('request', { offer: own.offer, privateData }, sender);
      this.handshake = { side, own, message, reader: new MessageReader() };
      this.host.descriptors.watch(socket, EPOLLOUT, this);
    });
    this.ready();
  }

  accept(
    incoming: IncomingConnection,
    privateData: Uint8Array,
    parameters: ConnectionParameters,
  ): void {
    if (this.state !== 'idle') {
      incoming.reject(NO_BYTES);
      return;
    }
    const request = downcast(incoming, SocketRequest);
    this.state = 'accepting';
    this.ends = { local: request.local, remote: request.remote };
    this.step(() => {
      const socket = (this.socket = request.takeSocket());
      if (socket === undefined) throw new Error('the requester gave up before it was accepted');
      this.lastMessage = encodeReject('refusal', NO_BYTES);
      const side = this.sideWith(parameters);
      const own = makeReply(side, request.offer);
      const sender = localAddressOf(socket);
      const message = encodeOffer('reply', { offer: own.offer, privateData }, sender);
      this.handshake = { side, own, message, reader: new MessageReader() };
      this.host.descriptors.watch(socket, EPOLLIN, this);
      this.openQueuePair(this.handshake, request.offer, () => {
        const sent = sendMessage(socket, message);
        if (sent < 0) throw new SystemError('send', sent);
        this.lastMessage = DISCONNECT;
      });
    });
  }

  ready(): void {
    const { socket, handshake, state } = this;
    if (socket === undefined || handshake === undefined) return;
    this.step(() => {
      if (this.lookup !== undefined) {
        // It is our turn to send, so any input means that the peer has left.
        if (discardInput(socket) !== WOULD_BLOCK)
          throw new Error('the peer gave up in mid-handshake');
      } else if (state === 'dialing') this.sendRequest(socket, handshake);
      else if (state === 'requesting') this.readAnswer(socket, handshake);
      else if (state === 'accepting') this.readReady(socket, handshake);
      else if (discardInput(socket) !== WOULD_BLOCK) this.peerDisconnected();
    });
  }

  disconnect(): void {
    if (this.state !== 'connected') return;
    // The queue pair stays up meanwhile, so that what the peer has already sent still succeeds.
    this.state = 'disconnecting';
    sendMessage(this.socket as number, DISCONNECT);
    this.lastMessage = NO_BYTES;
    const giveUp = (): void => this.end(WE_DISCONNECTED);
    this.deadline = this.host.descriptors.after(DISCONNECT_TIMEOUT_MS, giveUp);
  }

  failWithoutCause(end: ConnectionEnd): void {
    if (this.state !== 'disconnecting') this.end(end);
  }

  end(end: ConnectionEnd): void {
    if (this.state === 'ended') return;
    // The first message's failed completion can overtake the RTU.
    const hasReplied = this.state === 'accepting' && this.lookup === undefined;
    if (hasReplied && end.reason === 'broken') this.establish(NO_BYTES);
    this.abort();
    this.owner.ended(end);
  }

  abort(): void {
    if (this.state === 'ended') return;
    this.state = 'ended';
    this.deadline?.cancel();
    this.lookup?.destroy();
    this.queuePair.stop();
    this.closeSocket();
  }

  release(destroyQueuePair: () => void): void {
    destroyQueuePair();
  }

  private closeSocket(): void {
    const { socket, lastMessage, host } = this;
    this.socket = this.handshake = undefined;
    if (socket === undefined) return;
    // A reset in answer to uDAPL's last write would kill its process with SIGPIPE.
    if (lastMessage === undefined) host.descriptors.release(socket);
    else host.lingering.add(socket, lastMessage);
  }

  private step(action: () => void): void {
    try {
      action();
    } catch (cause) {
      this.end(this.failureOf(cause));
    }
  }

  private failureOf(cause: unknown): ConnectionEnd {
    const { message: detail } = cause as Error;
    if (this.state === 'accepting') return { reason: 'accept-error', detail, cause };
    if (cause instanceof DatError) return { reason: 'unreachable', detail, cause };
    const end = dialFailure(cause);
    if (!(cause instanceof SystemError) || cause.code !== 'ECONNREFUSED') return end;
    return { ...end, detail: `${end.detail} with the socket connection manager` };
  }

  private sideWith(parameters: ConnectionParameters): Side {
    const depths = { readsIn: this.options.maxReadsIn, readsOut: this.options.maxReadsOut };
    return { port: this.host.queryPort(), queuePair: this.queuePair.number, depths, parameters };
  }

  private sendRequest(socket: number, { message }: Handshake): void {
    const sent = sendMessage(socket, message);
    if (sent === WOULD_BLOCK) return;
    if (sent < 0) throw new SystemError('connect', sent);
    this.state = 'requesting';
    this.ends = endsOf(socket);
    this.host.descriptors.watch(socket, EPOLLIN, this);
  }

  private readAnswer(socket: number, handshake: Handshake): void {
    const bytes = handshake.reader.read(socket);
    const answer = decodeAnswer(bytes);
    if (answer === undefined) return;
    const { privateData } = answer;
    if (answer.op === 'reply') {
      this.openQueuePair(handshake, answer.offer, () => {
        // If the acceptor has closed since its reply, the next read reports that as a disconnect.
        sendMessage(socket, READY);
        this.lastMessage = DISCONNECT;
        this.establish(privateData);
        if (bytes.length > answer.size) this.peerDisconnected();
      });
    } else if (answer.op === 'reject') {
      this.end({ reason: 'peer-rejected', detail: 'the peer rejected it', privateData });
    } else {
      this.end({ reason: 'non-peer-rejected', detail: "the peer's connection manager refused it" });
    }
  }

  private readReady(socket: number, { reader }: Handshake): void {
    const bytes = reader.read(socket);
    if (!isReady(bytes)) return;
    this.establish(NO_BYTES);
    if (bytes.length > READY.length) this.peerDisconnected();
  }

  /** Takes the queue pair to RTS and calls `proceed`. */
  private openQueuePair({ side, own }: Handshake, theirs: Offer, proceed: () => void): void {
    const { path, depths, options } = agree(side, own, theirs);
    const open = (isAbsent: boolean): void => {
      this.lookup?.destroy();
      this.lookup = undefined;
      if (isAbsent) {
        throw new DatError('DAT_INVALID_ADDRESS', `no host answers for its GID ${path.peer.gid}`);
      }
      this.queuePair.openPath(path, depths, options);
      this.readsOut = depths.readsOut;
      proceed();
    };
    this.lookup = findNeighbour(this.host, path, (isAbsent) => this.step(() => open(isAbsent)));
    if (this.lookup === undefined) open(false);
  }

  private establish(privateData: Uint8Array): void {
    this.state = 'connected';
    const own = { ...(this.ends as Ends), privateData, maxReadsOut: this.readsOut };
    this.owner.established(connectionInfoOf(this.host.profile, own));
  }

  private peerDisconnected(): void {
    if (this.state === 'disconnecting') {
      this.end(WE_DISCONNECTED);
      return;
    }
    this.state = 'draining';
    this.closeSocket();
    const drain = new RequestDrain(this, this.queuePair, this.owner, this.host.descriptors);
    this.deadline = drain;
    drain.poll();
  }
}
