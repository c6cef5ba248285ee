"""Compares our server's throughput and latency with stock SGLang's. See docs/serving.md."""
