/** Lists and opens the local devices that carry MADs. */
import { inspect, type InspectOptions } from 'node:util';
import { invalidParameter } from '../support/arguments.js';
import { DatError } from '../support/errors.js';
import { printState } from '../support/print-state.js';
import { PortAgents } from './agents.js';
import type { Driver, LocalPortInfo, MadDeviceInfo } from './driver.js';
import { MadPort } from './port.js';
import { MadService, type ServeOptions } from './service.js';
import { umadDriver } from './umad-driver.js';

/**
 * Lists this machine's InfiniBand and RoCE devices: `umad_get_ca_device_list`. It throws if
 * libibumad is not installed.
 */
export function listMadDevices(): MadDeviceInfo[] {
  return umadDriver.list();
}

/**
 * Opens every port of a device, as `umad_open_port` does, and registers agents on each. If one port
 * fails, none stays open. With no name it opens the device that has the best port, as
 * `MadDevice.port` ranks them.
 */
export function openMadDevice(name?: string): MadDevice {
  return new MadDevice(umadDriver, name);
}

function rank({ subnetManagement, state }: LocalPortInfo): number {
  return (subnetManagement ? 4 : 0) + (state === 'active' ? 2 : state === 'down' ? 0 : 1);
}

function best<Port extends LocalPortInfo>(ports: readonly Port[]): Port {
  return ports.toSorted((a, b) => rank(b) - rank(a))[0];
}

function choose(devices: MadDeviceInfo[], name: string | undefined): MadDeviceInfo {
  const port = best(devices.flatMap(({ ports }) => ports));
  const device = devices.find((each) =>
    name === undefined ? each.ports.includes(port) : each.name === name,
  );
  if (device !== undefined) return device;
  const called = name === undefined ? '' : ` called ${JSON.stringify(name)}`;
  const others = devices.map((each) => each.name).join(', ');
  throw new DatError(
    'DAT_PROVIDER_NOT_FOUND',
    `There is no InfiniBand or RoCE device${called}` +
      (others === '' ? '; run "udapl doctor"' : `, only ${others}`),
  );
}

/** An open device, which libibumad calls a CA, with agents on every port. */
export class MadDevice implements MadDeviceInfo {
  readonly name: string;
  readonly guid: string;
  readonly ports: readonly MadPort[];
  private readonly agents: PortAgents[] = [];
  private readonly services = new Set<MadService>();

  /** @internal */
  constructor(driver: Driver, name?: string) {
    if (name !== undefined && typeof name !== 'string') {
      throw invalidParameter('The name of a device', 'a string, or undefined', name);
    }
    const info = choose(driver.list(), name);
    this.name = info.name;
    this.guid = info.guid;
    try {
      for (const port of info.ports) {
        this.agents.push(new PortAgents(driver, info.name, port, (cause) => this.release(cause)));
      }
    } catch (error) {
      this.release();
      throw error;
    }
    this.ports = this.agents.map((agents) => new MadPort(agents));
  }

  /** `false` once the device has been closed, or removed from the machine. */
  get isOpen(): boolean {
    return this.agents.every(({ closed }) => !closed);
  }

  /**
   * Returns a port by its number. The default is the best port: one with subnet management is
   * preferred, and then an active one.
   */
  port(number?: number): MadPort {
    const port =
      number === undefined ? best(this.ports) : this.ports.find((each) => each.number === number);
    if (port !== undefined) return port;
    const numbers = this.ports.map((each) => each.number).join(' or ');
    throw invalidParameter(`A port of ${this.name}`, numbers, number);
  }

  /** Registers for a class's requests on every port, or on none if one refuses: `umad_register`. */
  serve(options: ServeOptions): MadService {
    const service = new MadService(this.agents, options, this.services);
    this.services.add(service);
    return service;
  }

  /**
   * Closes the services, fails outstanding requests with `DAT_ABORT`, and closes the ports in
   * reverse order.
   */
  close(): void {
    this.release();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** @internal */
  [inspect.custom](_depth: number, options: InspectOptions): string {
    const { name, guid, ports, isOpen } = this;
    return printState(this, { name, guid, ports, isOpen }, options);
  }

  private release(cause?: unknown): void {
    for (const service of [...this.services].reverse()) service.close();
    for (const agents of this.agents.toReversed()) agents.close(cause);
  }
}
