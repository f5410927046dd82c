"""Training data, benchmarks and their seeded splits."""
