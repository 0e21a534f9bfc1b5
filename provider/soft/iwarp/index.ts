/** The TCP link: the parts that the device imports. */
export { TcpLink } from './link.js';
export { checkIwarpOptions } from './options.js';
