/**
 * C layouts and constants. Everything declared through this file is listed in `declarations`,
 * which the ABI test compares with the installed headers, so use the C names throughout.
 */
import injectRef from 'ref-struct-di';

export interface CType {
  readonly size: number;
  readonly alignment: number;
}

export interface Layout<Field extends string = string> extends CType {
  /** Each field's offset in bytes. */
  readonly at: Readonly<Record<Field, number>>;
}

const scalar = (size: number): CType => ({ size, alignment: size });

/** The scalar types, which are the same on x64 and arm64. */
export const u8 = scalar(1);
export const u16 = scalar(2);
export const u32 = scalar(4);
export const u64 = scalar(8);
export const int = u32;
export const pointer = u64;

export function array(element: CType, count: number): CType {
  return { size: element.size * count, alignment: element.alignment };
}

/** What the ABI test checks: C expressions, each with the value that we assume for it. */
export const declarations: [expression: string, value: number][] = [];

// Only offsets are needed, so ref-struct-di gets a stub in place of the native `ref` module.
const defineStruct = injectRef({
  coerceType: ({ size, alignment }: CType) => ({ size, alignment, indirection: 1 }),
});

/**
 * Lays out a struct. A field whose name starts with `_` is padding, which the ABI test skips.
 * `prefix` marks a struct of which we declare only the first fields, and which we never allocate.
 */
export function struct<Field extends string>(
  cName: string,
  fields: Record<Field, CType>,
  { packed = false, prefix = false } = {},
): Layout<Field> {
  const members = Object.entries<CType>(fields);
  const computed = defineStruct(
    members.map(([name, type]) => [type, name]),
    { packed },
  );
  const at = Object.fromEntries(members.map(([name]) => [name, computed.fields[name].offset]));
  if (!prefix) declarations.push([`sizeof(${cName})`, computed.size]);
  for (const [name, type] of members.filter(([name]) => !name.startsWith('_'))) {
    declarations.push([`offsetof(${cName}, ${name})`, at[name]]);
    if (!(prefix && name === members.at(-1)?.[0])) {
      declarations.push([`sizeof(((${cName} *)0)->${name})`, type.size]);
    }
  }
  return { size: computed.size, alignment: computed.alignment, at: at as Record<Field, number> };
}

/** Declares macros or enumerators under their C names. */
export function constants<const Values extends Record<string, number>>(values: Values): Values {
  declarations.push(...Object.entries(values));
  return values;
}
