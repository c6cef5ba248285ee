"""Device-resident MRoPE positions and lean Triton kernels for SGLang."""

__version__ = "0.2.0"
