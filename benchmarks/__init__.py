"""Speed and memory at full size, with random weights, beside peers. See docs/reference/benchmarks.md."""
