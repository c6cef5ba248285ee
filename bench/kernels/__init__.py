"""Our Triton kernels beside their peers: `python -m bench.kernels`."""
