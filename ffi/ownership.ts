/**
 * The descriptors and rdma-core objects that this thread owns. Each has an exit hook,
 * so a worker that dies frees its ports and connections, and no device touches a heap that is being
 * freed. Hooks run newest first, which destroys children before their parents.
 *
 *     create --> own() --+--> destroy()    removes the hook, then calls the C destructor
 *                        +--> thread ends  Node runs the hook, which is the C destructor
 */
import { addExitHook, lazyAddress, removeExitHook } from './exit-hooks.js';
import { libc } from './libc/libc.js';
import { lazyLibrary } from './native.js';
import { deallocateWindow, windowDeallocator } from './rdma/verbs.js';

interface Destructor {
  address(handle: number): number;
  call(handle: number): unknown;
}

function destructor(soname: string | null, name: string): Destructor {
  const library = lazyLibrary(soname, { destroy: `int ${name}(uintptr_t)` });
  return { address: lazyAddress(soname, name), call: (handle) => library().destroy(handle) };
}

const verbs = (name: string): Destructor => destructor('libibverbs.so.1', name);
const rdmacm = (name: string): Destructor => destructor('librdmacm.so.1', name);

const DESTRUCTORS = {
  window: { address: windowDeallocator, call: deallocateWindow },
  'queue-pair': verbs('ibv_destroy_qp'),
  'address-handle': verbs('ibv_destroy_ah'),
  'cm-id': rdmacm('rdma_destroy_id'),
  'cm-channel': rdmacm('rdma_destroy_event_channel'),
  'shared-queue': verbs('ibv_destroy_srq'),
  registration: verbs('ibv_dereg_mr'),
  'completion-queue': verbs('ibv_destroy_cq'),
  'completion-channel': verbs('ibv_destroy_comp_channel'),
  domain: verbs('ibv_dealloc_pd'),
  context: verbs('ibv_close_device'),
  descriptor: { address: lazyAddress(null, 'close'), call: (handle) => libc().close(handle) },
} satisfies Record<string, Destructor>;

export type ResourceKind = keyof typeof DESTRUCTORS;

/** Adds the exit hook of a resource that has just been created. */
export function own(kind: ResourceKind, handle: number): void {
  addExitHook(DESTRUCTORS[kind].address(handle), handle);
}

/**
 * Removes a resource's exit hook. Call this before destroying the resource: if the thread dies in
 * between, the resource leaks rather than being freed twice.
 */
export function disown(kind: ResourceKind, handle: number): void {
  removeExitHook(DESTRUCTORS[kind].address(handle), handle);
}

/** Destroys a resource that was given to `own`, and returns the call's result. */
export function destroy(kind: ResourceKind, handle: number): unknown {
  disown(kind, handle);
  return DESTRUCTORS[kind].call(handle);
}

export function closeDescriptor(descriptor: number): void {
  destroy('descriptor', descriptor);
}
