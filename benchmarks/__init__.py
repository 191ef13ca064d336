"""canter, the limit and the peers, measured in turn in one run. See docs/benchmarks.md."""
