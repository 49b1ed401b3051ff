"""Generated scenes, real servers and checks, which the benchmarks and the tests share."""
