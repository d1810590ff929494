"""Benchmarks. Each is a module to run from the repository's root; see benchmarks/README.md."""
