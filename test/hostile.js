/** Arguments that lose their memory, or that run code. The lab's guests load it too. */

/** Transfers a view's buffer away, and returns the view. */
export function detach(view) {
  structuredClone(view.buffer, { transfer: [view.buffer] });
  return view;
}

export const detached = (View, length) => detach(new View(new ArrayBuffer(length)));

/** A view of a fixed length, whose buffer can be shrunk from under it. */
export const shrinkable = (View, length) =>
  new View(new ArrayBuffer(length, { maxByteLength: length }), 0, length);

/** A view that is out of bounds, since its buffer has only `left` bytes now. */
export function shrunk(View, length, left = 0) {
  const view = shrinkable(View, length);
  view.buffer.resize(left);
  return view;
}

/** Makes a property run `action` whenever it is read. */
export function withGetter(object, name, action) {
  const value = object[name];
  return Object.defineProperty(object, name, { enumerable: true, get: () => (action(), value) });
}

/** Gives a view to a web byte stream, which detaches its buffer unless it refuses it. */
export function giveToByteStream(view) {
  try {
    new ReadableStream({ type: 'bytes', start: (controller) => controller.enqueue(view) });
  } catch (error) {
    if (!(error instanceof TypeError) && error.code !== 'ERR_OPERATION_FAILED') throw error;
  }
}
