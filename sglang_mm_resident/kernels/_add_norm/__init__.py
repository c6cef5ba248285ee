"""A residual add and the LayerNorm or RMSNorm that follows it."""
