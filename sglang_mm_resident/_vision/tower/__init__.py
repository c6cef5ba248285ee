"""A vision tower as we run it: the layers and weights of SGLang, joined by our kernels."""
