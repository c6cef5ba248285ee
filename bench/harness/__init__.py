"""What the demo, the benchmarks and the tests share: a checkpoint, a server and a judge."""
