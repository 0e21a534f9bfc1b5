/** The TCP link: what the device needs of it. */
export { TcpLink } from './link.js';
export { checkIwarpOptions } from './options.js';
