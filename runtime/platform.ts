/** For the layers that may not import `ffi/`. */
export { checkPlatform } from '../ffi/native.js';
