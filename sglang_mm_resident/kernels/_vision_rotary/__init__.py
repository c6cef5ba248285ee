"""The vision towers' rotary embedding, in place on a packed qkv."""
