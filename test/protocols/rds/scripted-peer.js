import { firstValueFrom } from 'rxjs';
import { openAdapter } from 'udapl';
import { Flag, connectPrivate, parse } from './frames.js';
import { freshAddress } from './helpers.js';

/** A plain endpoint that connects as Linux does, and sends whatever frames the test gives it. */
export class ScriptedPeer {
  address = freshAddress();
  adapter = openAdapter('soft', { address: this.address });
  zone = this.adapter.createProtectionZone();
  receiveBuffer = this.zone.allocate(4144);

  /** It listens where `socket` expects a peer that names no service port. */
  constructor(t, socket) {
    t.teardown(() => this.adapter.close());
    this.target = socket.address();
    this.point = this.adapter.listen({ port: 18634 });
  }

  /** Resolves with the answer's private data. */
  async connect(terms, privateData = connectPrivate(this.address, this.target.address, terms)) {
    const { address: host, servicePort: port } = this.target;
    this.endpoint = this.zone.createEndpoint();
    const options = { host, port, localAddress: this.address, privateData };
    return Buffer.from((await this.endpoint.connect(options)).privateData);
  }

  request() {
    return firstValueFrom(this.point.requests$);
  }

  async accept(terms) {
    const request = await this.request();
    this.endpoint = this.zone.createEndpoint();
    const privateData = connectPrivate(this.address, this.target.address, terms);
    await request.accept(this.endpoint, { privateData });
  }

  /** Resolves with whether every frame was sent. */
  async send(...frames) {
    const regions = frames.map((bytes) => this.zone.register(bytes));
    const outcomes = await Promise.allSettled(regions.map((each) => this.endpoint.send(each)));
    for (const region of regions) region.close();
    return outcomes.every(({ status }) => status === 'fulfilled');
  }

  /** The next frame that `matches`; by default, one of a message. */
  async next(matches = ({ sequence }) => sequence !== 0) {
    for (;;) {
      const { length } = await this.endpoint.receive(this.receiveBuffer);
      const header = parse(Buffer.from(this.receiveBuffer.bytes.subarray(0, length)));
      if (matches(header)) return header;
    }
  }

  async nextMap() {
    const isMap = ({ flags }) => flags === Flag.map;
    return Buffer.concat([(await this.next(isMap)).payload, (await this.next(isMap)).payload]);
  }
}
