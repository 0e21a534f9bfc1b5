/** `import SPECIFIER`: prints the milliseconds that a new process takes to import it. */
const start = performance.now();
await import(process.argv[2]);
const elapsed = performance.now() - start;
console.log(elapsed);
