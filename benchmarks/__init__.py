"""Speed and memory beside the peers. Run `python -m benchmarks`."""
