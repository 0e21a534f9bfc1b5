declare module 'ref-struct-di' {
  interface StructType {
    size: number;
    alignment: number;
    fields: Record<string, { offset: number }>;
  }
  export default function inject(
    ref: object,
  ): (fields: [type: object, name: string][], options: { packed: boolean }) => StructType;
}
