"""MRoPE positions: a token's index plus its request's delta, on three axes."""
