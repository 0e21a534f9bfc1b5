/** The registry of this thread's providers. */
import { nextMicrotask } from '../runtime/timers.js';
import { DatError } from '../support/errors.js';
import type { AdapterInfo } from './attributes.js';
import type { Device, Provider } from './contract.js';
import { softProvider } from './soft/index.js';
import { verbsProvider } from './verbs/index.js';

const BUILT_IN: Provider[] = [verbsProvider, softProvider];

const providers = new Map(BUILT_IN.map((provider) => [provider.name, provider]));
const watchers = new Set<() => void>();
const openDevices = new Map<Provider, number>();

/**
 * Adds a provider, whose adapters can then be opened by name: `dat_registry_add_provider`. Returns
 * a function that removes it again.
 */
export function registerProvider(provider: Provider): () => void {
  const { name, list, open } = (provider ?? {}) as unknown as Record<string, unknown>;
  if (typeof name !== 'string' || typeof list !== 'function' || typeof open !== 'function') {
    throw new DatError('DAT_INVALID_PARAMETER', 'A provider needs a name, list() and open()');
  }
  if (providers.has(name)) {
    const message = `There is a provider called ${JSON.stringify(name)} already`;
    throw new DatError('DAT_PROVIDER_ALREADY_REGISTERED', message);
  }
  providers.set(name, provider);
  providersChanged();
  return () => {
    if ((openDevices.get(provider) ?? 0) > 0) {
      const message = `The provider ${JSON.stringify(name)} has adapters open; close them first`;
      throw new DatError('DAT_PROVIDER_IN_USE', message);
    }
    if (providers.get(name) === provider) providers.delete(name);
    providersChanged();
  };
}

/** Returns a registered provider, such as `'verbs'` or `'soft'`, for another to build on. */
export function getProvider(name: string): Provider {
  const provider = providers.get(name);
  if (provider !== undefined) return provider;
  const known = [...providers.keys()].join(', ');
  const message = `There is no provider called ${JSON.stringify(name)}, only ${known}`;
  throw new DatError('DAT_PROVIDER_NOT_FOUND', message);
}

const providerOfDevice = new WeakMap<Device, Provider>();

/** Keeps a provider from being removed until `deviceClosed`. */
export function deviceOpened(device: Device, provider: Provider): void {
  providerOfDevice.set(device, provider);
  openDevices.set(provider, (openDevices.get(provider) ?? 0) + 1);
}

export function isBuiltIn(device: Device): boolean {
  return BUILT_IN.some((provider) => provider === providerOfDevice.get(device));
}

export function deviceClosed(device: Device): void {
  const provider = providerOfDevice.get(device);
  if (provider === undefined) return;
  const count = (openDevices.get(provider) ?? 0) - 1;
  if (count > 0) openDevices.set(provider, count);
  else openDevices.delete(provider);
}

export interface Survey {
  readonly adapters: AdapterInfo[];
  /** One line for each provider whose `list()` threw. */
  readonly problems: string[];
}

export function surveyAdapters(only?: string): Survey {
  const survey: Survey = { adapters: [], problems: [] };
  for (const provider of providers.values()) {
    if (only !== undefined && provider.name !== only) continue;
    try {
      const adapters = provider.list().map((info) =>
        Object.defineProperty({ ...info, provider: provider.name }, 'bindsAnyAddress', {
          value: info.bindsAnyAddress,
        }),
      );
      survey.adapters.push(...adapters);
    } catch (error) {
      survey.problems.push(`${provider.name}: ${(error as Error).message}`);
    }
  }
  return survey;
}

/**
 * Calls `onChange` whenever `surveyAdapters` may have changed. Returns a function that stops that.
 */
export function watchProviders(onChange: () => void): () => void {
  const watchAll = (): Stop[] => [...providers.values()].map((each) => each.watch?.(onChange));
  let stops = watchAll();
  const stopAll = (): void => stops.forEach((stop) => stop?.());
  const restart = (): void => {
    stopAll();
    stops = watchAll();
    onChange();
  };
  watchers.add(restart);
  return () => {
    if (watchers.delete(restart)) stopAll();
  };
}

type Stop = (() => void) | undefined;

function providersChanged(): void {
  nextMicrotask(() => [...watchers].forEach((restart) => watchers.has(restart) && restart()));
}
