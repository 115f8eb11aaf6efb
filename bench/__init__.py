"""The benchmarks and the demo. Run them from the root of the checkout, as `python -m bench.<name>`."""
