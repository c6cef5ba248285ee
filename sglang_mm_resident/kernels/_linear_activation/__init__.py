"""The first layer of an MLP, with its activation applied before the result is stored."""
