"""The parts of `benchmarks.gpu_race`."""
