"""Sweeps sizes around the benchmarks, to find where the default is slower than plain JAX."""
