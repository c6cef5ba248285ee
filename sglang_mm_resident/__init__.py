"""Device-resident MRoPE positions and lean Triton kernels for SGLang."""
