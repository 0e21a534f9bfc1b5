/** Compiles programs as a careful user would, against the build's public entry points. */
import ts from 'typescript';
import { compilerOptions, root } from '../package/entry-points.js';

/** `sources` maps the path of each `.mts` file to its text. The file itself need not exist. */
export function compile(sources) {
  const { options } = ts.convertCompilerOptionsFromJson(compilerOptions, root);
  const host = ts.createCompilerHost(options);
  // Parsing the doc comments of Node's and RxJS's types takes much of the time.
  host.jsDocParsingMode = ts.JSDocParsingMode.ParseNone;
  host.readFile = (path) => sources.get(path) ?? ts.sys.readFile(path);
  const program = ts.createProgram([...sources.keys()], options, host);
  return {
    /** The errors in one file. Lines count from 1. */
    errorsIn(path) {
      const file = program.getSourceFile(path);
      const errors = [program.getSyntacticDiagnostics(file), program.getSemanticDiagnostics(file)];
      return errors.flat().map(({ start, messageText }) => ({
        line: file.getLineAndCharacterOfPosition(start).line + 1,
        message: ts.flattenDiagnosticMessageText(messageText, '\n'),
      }));
    },
    /** Writes an `.mjs` file beside each source. Emitting all at once would check every library. */
    emit() {
      for (const path of sources.keys()) program.emit(program.getSourceFile(path));
    },
  };
}
