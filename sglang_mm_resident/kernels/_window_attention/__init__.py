"""The rotary embedding and attention within short windows, from a packed qkv."""
