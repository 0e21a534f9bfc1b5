/**
 * Compares the public API with the reports in api/, one for each entry point. With `--update` it
 * rewrites them instead.
 */
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { parseArgs } from 'node:util';
import { Extractor, ExtractorConfig } from '@microsoft/api-extractor';
import { compilerOptions, entryPoints, linkedProject, manifest, root } from './entry-points.js';

const { update = false } = parseArgs({ options: { update: { type: 'boolean' } } }).values;
const reportFolder = join(root, 'api');
const reportOf = ({ specifier }) => `${specifier.replaceAll('/', '-')}.api.md`;

/**
 * The types that derive a client's from its service's. Users do not name most of them, so they appear in
 * the report without being exported.
 */
const RPC_TYPES = readFileSync(join(root, 'dist/protocols/rpc/types.d.ts'), 'utf8');
const isRpcHelper = ({ text }) => new RegExp(`type ${/"(\w+)"/.exec(text)[1]}\\b`).test(RPC_TYPES);

/** The copies import the layers below by the package's name, or every report would repeat them. */
function copyDeclarations(project) {
  const paths = readdirSync(join(root, 'dist'), { recursive: true });
  for (const path of paths.filter((each) => each.endsWith('.d.ts'))) {
    const text = readFileSync(join(root, 'dist', path), 'utf8');
    const copy = join(project, 'dist', path);
    mkdirSync(dirname(copy), { recursive: true });
    writeFileSync(
      copy,
      text
        .replace(/(\.\.\/)+dat\/index\.js/g, manifest.name)
        .replaceAll('../channel/index.js', `${manifest.name}/channel`),
    );
  }
  writeFileSync(join(project, 'package.json'), '{ "name": "report", "type": "module" }');
}

function extract(project, entryPoint) {
  const types = join(project, entryPoint.types);
  const silent = { logLevel: 'none' };
  const config = ExtractorConfig.prepare({
    packageJsonFullPath: join(project, 'package.json'),
    packageJson: { name: reportOf(entryPoint).replace('.api.md', '') },
    configObject: {
      projectFolder: project,
      mainEntryPointFilePath: types,
      newlineKind: 'lf',
      compiler: { overrideTsconfig: { compilerOptions, files: [types] } },
      apiReport: {
        enabled: true,
        includeForgottenExports: true,
        reportFileName: reportOf(entryPoint),
        reportFolder,
        reportTempFolder: project,
      },
      messages: {
        compilerMessageReporting: { default: { logLevel: 'error' } },
        extractorMessageReporting: {
          default: { logLevel: 'error' },
          // A type that a public declaration names must be one that users can import.
          'ae-forgotten-export': { logLevel: 'error', addToApiReportFile: false },
          'ae-missing-release-tag': silent,
          'ae-undocumented': silent,
        },
      },
    },
  });
  return Extractor.invoke(config, {
    localBuild: update,
    printApiReportDiff: !update,
    // Its own advice on a change names files that this script does not keep.
    messageCallback: (message) => {
      if (message.messageId === 'ae-forgotten-export' && isRpcHelper(message))
        message.logLevel = 'none';
      message.handled = /^console-(preamble|api-report-(not-)?copied)$/.test(message.messageId);
    },
  });
}

function fail(message) {
  console.error(message);
  process.exitCode = 1;
}

const ADVICE = 'If that is meant, run `npm run api` and commit the result.';
const project = linkedProject();
try {
  copyDeclarations(project);
  for (const entryPoint of entryPoints) {
    const { errorCount, apiReportChanged } = extract(project, entryPoint);
    if (errorCount > 0) fail(`The types of ${entryPoint.specifier} have errors.`);
    if (apiReportChanged && update) console.log(`Updated api/${reportOf(entryPoint)}`);
    else if (apiReportChanged) fail(`The API of ${entryPoint.specifier} has changed. ${ADVICE}`);
  }
} finally {
  rmSync(project, { recursive: true });
}

for (const report of readdirSync(reportFolder)) {
  if (entryPoints.some((entryPoint) => reportOf(entryPoint) === report)) continue;
  if (update) rmSync(join(reportFolder, report));
  else fail(`The entry point of api/${report} has gone. ${ADVICE}`);
}
