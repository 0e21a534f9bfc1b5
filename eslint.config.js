import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import globals from 'globals';
import typescript from 'typescript-eslint';

const TOP = ['cli', 'testing', 'examples', 'bench'];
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

const layers = (names, message) => ({ regex: `^(\\.\\./)+(${names.join('|')})/`, message });
const above = (...names) => layers([...names, ...TOP], 'Imports point down the layers.');
const publicOnly = layers(
  ['ffi', 'provider', 'dat', 'protocols', 'testing'],
  "Use a public entry point, such as 'udapl'.",
);
const restrict = (files, ...patterns) => ({
  files,
  rules: { 'no-restricted-imports': ['error', { patterns }] },
});

export default defineConfig(
  { ignores: ['dist', 'coverage', 'docs/reference'] },
  js.configs.recommended,
  { languageOptions: { globals: globals.node }, rules: { eqeqeq: 'error' } },
  {
    files: ['**/*.ts'],
    extends: [typescript.configs.strictTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    rules: {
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
    files: ['{support,ffi,provider,dat,protocols}/**'],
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
  restrict(['support/**'], KOFFI, OWN_PACKAGE, above('ffi', 'provider', 'dat', 'protocols')),
  restrict(['ffi/**'], KOFFI, OWN_PACKAGE, above('provider', 'dat', 'protocols')),
  restrict(['ffi/native.ts'], OWN_PACKAGE, above('provider', 'dat', 'protocols')),
  restrict(['provider/**'], KOFFI, OWN_PACKAGE, above('dat', 'protocols')),
  restrict(['dat/**'], KOFFI, OWN_PACKAGE, above('protocols'), {
    regex: '/provider/(verbs|soft)/',
    message: 'dat/ asks what a provider can do, never which one it is.',
  }),
  restrict(['protocols/**'], KOFFI, above('ffi', 'provider'), {
    regex: '/dat/(?!(index|support)\\.js$)',
    message: "Protocols stand on dat's public API and on dat/support.ts.",
  }),
  restrict(['testing/**'], KOFFI, layers(['cli', 'examples', 'bench'], 'Imports point down.')),
  restrict(['cli/**'], KOFFI, layers(['examples', 'bench'], 'Imports point down.')),
  restrict(['examples/**'], KOFFI, publicOnly, layers(['cli', 'bench'], 'Examples stand alone.')),
);
