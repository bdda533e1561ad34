"""Results as tables, JSON files and plots. docs/benchmark.md describes them."""
