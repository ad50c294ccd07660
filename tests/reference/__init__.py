"""Reference implementations and case generators shared by the tests and the benchmarks."""
