/** What the agents need from the system. umad-driver.ts provides it through libibumad. */
import type { PortState } from './attributes.js';

/** A port of this machine, as it was when its device was listed or opened. */
export interface LocalPortInfo {
  /** The port number, from 1. A switch is managed through port 0. */
  readonly number: number;
  readonly guid: string;
  /** The base LID. It is 0 on Ethernet, and until a subnet manager has assigned one. */
  readonly lid: number;
  readonly state: PortState;
  /** Whether the port carries subnet management. RoCE ports and virtual functions do not. */
  readonly subnetManagement: boolean;
}

export interface MadDeviceInfo {
  readonly name: string;
  readonly guid: string;
  readonly ports: readonly LocalPortInfo[];
}

/** @internal */
export interface Address {
  readonly lid: number;
  readonly queuePair: number;
  readonly gid?: string;
  /** Which of the local port's GIDs goes with `gid`. */
  readonly gidIndex?: number;
  readonly serviceLevel?: number;
  readonly pathBits?: number;
  readonly partitionIndex?: number;
}

/** @internal */
export interface Packet {
  /** Whether this is one of our own requests, which the kernel hands back when no reply came. */
  readonly timedOut: boolean;
  readonly from: Address;
  readonly bytes: Uint8Array;
}

/** @internal */
export interface PortListener {
  received(packet: Packet): void;
  /** Called when the port cannot be read any more. */
  failed(error: unknown): void;
}

/** @internal */
export interface DriverPort {
  /**
   * Returns the new agent's id. The agent receives replies to its requests, and requests with
   * `methods`.
   */
  register(managementClass: number, classVersion: number, methods: readonly number[]): number;
  unregister(agent: number): void;
  /** With a `timeout` of 0 no reply is awaited. */
  send(agent: number, to: Address, bytes: Uint8Array, timeout: number): void;
  close(): void;
}

/** @internal */
export interface Driver {
  list(): MadDeviceInfo[];
  open(device: string, port: number, listener: PortListener): DriverPort;
}
