"""SiLU-multiply with FP8 group quantisation, between an MoE layer's two GEMMs."""
