import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import { createTypeScriptImportResolver } from 'eslint-import-resolver-typescript';
import { createNodeResolver, importX } from 'eslint-plugin-import-x';
import globals from 'globals';
import typescript from 'typescript-eslint';

/** From the bottom up. Each may import only those before it. */
const LAYERS = [
  'support',
  'ffi',
  'runtime',
  'provider',
  'dat',
  'protocols',
  'mad',
  'testing',
  'cli',
  'examples',
  'bench',
];
/** The other folders of protocols/ that each may import. */
const PROTOCOLS = {
  common: [],
  messaging: ['common'],
  channel: ['common', 'messaging'],
  rpc: ['common', 'channel'],
  mpi: ['common', 'messaging'],
  cm: ['common'],
  rds: ['common'],
};
const LIBRARY = '{support,ffi,runtime,provider,dat,protocols,mad}/**';

const KOFFI = { regex: '^koffi$', message: 'Only ffi/native.ts imports koffi.' };
const OWN_PACKAGE = { regex: '^udapl(/|$)', message: 'Import the layer below by its path.' };
const FAKEABLE = [
  'setTimeout',
  'setInterval',
  'setImmediate',
  'queueMicrotask',
  'performance',
  'Date',
];

const forbid = (target, from, message, except) => ({ target, from, message, except });

const ZONES = [
  ...LAYERS.slice(0, -1).map((layer, index) =>
    forbid(layer, LAYERS.slice(index + 1), 'Imports point down the layers.'),
  ),
  ...Object.entries(PROTOCOLS).map(([name, below]) =>
    forbid(`protocols/${name}`, 'protocols', 'Imports point down the protocols.', [
      name,
      ...below.map((other) => (other === 'common' ? other : `${other}/index.ts`)),
    ]),
  ),
  forbid(
    'dat',
    ['provider/verbs', 'provider/soft'],
    'Ask what a provider can do, not which it is.',
  ),
  forbid('protocols', ['ffi', 'provider'], 'Protocols stand on dat/ and runtime/.'),
  forbid('protocols', 'dat', 'Protocols use the entry point of dat/.', ['index.ts']),
  forbid('mad', ['provider', 'dat', 'protocols'], 'mad/ stands on runtime/ and ffi/.'),
  forbid(
    'examples',
    ['ffi', 'runtime', 'provider', 'dat', 'protocols', 'mad', 'testing', 'cli'],
    "Use a public entry point, such as 'udapl'.",
  ),
];

const restrict = (files, ...patterns) => ({
  files,
  rules: { 'no-restricted-imports': ['error', { patterns }] },
});

export default defineConfig(
  { ignores: ['dist', 'coverage', 'docs/reference', 'test/release/fixtures'] },
  js.configs.recommended,
  { languageOptions: { globals: globals.node }, rules: { eqeqeq: 'error' } },
  {
    plugins: { 'import-x': importX },
    settings: {
      'import-x/extensions': ['.ts', '.js'],
      'import-x/resolver-next': [createTypeScriptImportResolver()],
    },
    rules: {
      'import-x/no-duplicates': ['error', { 'prefer-inline': true }],
      'import-x/order': [
        'error',
        {
          groups: ['builtin', ['external', 'internal'], 'parent', ['sibling', 'index']],
          alphabetize: { order: 'asc' },
        },
      ],
    },
  },
  {
    // No compiler reads the tests, so this finds their imports of what dist/ no longer has.
    files: ['test/**/*.js'],
    settings: { 'import-x/resolver-next': [createNodeResolver()] },
    rules: {
      'import-x/no-unresolved': 'error',
      'import-x/named': 'error',
      'import-x/namespace': 'error',
    },
  },
  {
    files: ['**/*.ts'],
    extends: [typescript.configs.strictTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    rules: {
      'import-x/no-restricted-paths': ['error', { zones: ZONES }],
      'import-x/no-cycle': ['error', { ignoreExternal: true }],
      // A type import must be marked, or no-cycle would count it.
      '@typescript-eslint/consistent-type-imports': ['error', { fixStyle: 'inline-type-imports' }],
      '@typescript-eslint/explicit-function-return-type': ['error', { allowExpressions: true }],
      '@typescript-eslint/no-confusing-void-expression': ['error', { ignoreArrowShorthand: true }],
      '@typescript-eslint/restrict-template-expressions': ['error', { allowNumber: true }],
      // Callers may be plain JavaScript, so checks that the types make redundant are wanted.
      '@typescript-eslint/no-unnecessary-condition': 'off',
      // Enums name the values of words that are read from memory as plain numbers.
      '@typescript-eslint/no-unsafe-enum-comparison': 'off',
    },
  },
  {
    // Const enums give these offsets and bit fields, since tsc writes them out as plain numbers.
    files: ['provider/soft/shm/**'],
    rules: {
      '@typescript-eslint/no-duplicate-enum-values': 'off',
      '@typescript-eslint/prefer-literal-enum-member': 'off',
    },
  },
  {
    files: [LIBRARY],
    ignores: ['runtime/timers.ts'],
    rules: {
      'no-restricted-globals': [
        'error',
        ...FAKEABLE.map((name) => ({
          name,
          message: 'Test runners fake it: see runtime/timers.ts.',
        })),
      ],
    },
  },
  restrict(['**/*.ts'], KOFFI),
  restrict([LIBRARY], KOFFI, OWN_PACKAGE),
  restrict(['ffi/native.ts'], OWN_PACKAGE),
);
