import { posix } from 'node:path';
import { Converter } from 'typedoc';
import { entryPoints } from './test/package/entry-points.js';

/** Names each module as users import it, not by its folder. */
function nameModules({ converter }) {
  converter.on(Converter.EVENT_RESOLVE_BEGIN, ({ project }) => {
    for (const module of project.children) {
      const isSource = ({ source }) => posix.dirname(source) === `./${module.name}`;
      module.name = entryPoints.find(isSource).specifier;
    }
  });
}

export default {
  entryPoints: entryPoints.map(({ source }) => source),
  plugin: [nameModules],
  out: 'docs/reference',
  readme: 'none',
  excludeInternal: true,
  excludeProtected: true,
  disableSources: true,
  // The reports in api/ track the types that users meet but cannot import.
  validation: { notExported: false },
  treatWarningsAsErrors: true,
};
