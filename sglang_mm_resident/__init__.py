"""Keeps a vision-language request's pixels, embeddings and positions on the device, in SGLang."""

__version__ = "0.4.0"
