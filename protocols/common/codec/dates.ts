/** Fake timers replace the global `Date`, perhaps before this module loads. V8 has the real one. */
import { cloneWithV8 } from './fallback.js';

// eslint-disable-next-line no-restricted-globals
const NativeDate = (cloneWithV8(new Date(0)) as Date).constructor as DateConstructor;

export const makeDate = (time: number): Date => new NativeDate(time);

export const timeOf = (date: Date): number => NativeDate.prototype.getTime.call(date);
