// `udapl run` has Node load this before each rank's script. It is CommonJS, since `--import` would
// change how Node loads the script itself.

// Node queues what does not fit in a pipe, and drops the queue at `process.exit()`. The flag is set
// again before each write, since a Node child that shares the pipe clears it.
for (const stream of [process.stdout, process.stderr]) {
  stream._handle?.setBlocking?.(true);
  const write = stream.write.bind(stream);
  stream.write = (...given) => {
    stream._handle?.setBlocking?.(true);
    return write(...given);
  };
}

// `fork` passes these flags on, and the rank's children are not ranks.
process.execArgv = process.execArgv.filter(
  (flag) => !/^--require=.*\/run\/preload\.cjs$/.test(flag),
);
