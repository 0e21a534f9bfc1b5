/** Throws under a launcher that kills at once. With `kill`, it dies where that would kill it. */
import { init } from 'udapl/mpi';

await init();
process.on('exit', () => {
  console.log('exit handler');
  if (process.argv[2] === 'kill') process.kill(process.pid, 'SIGKILL');
});
(function compute() {
  throw new RangeError('the mesh is torn');
})();
