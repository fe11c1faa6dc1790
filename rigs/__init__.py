"""What tests and benchmarks share: toy tasks, simulated data and scripted players."""
