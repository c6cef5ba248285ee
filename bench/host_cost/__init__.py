"""Host time to prepare one step's MRoPE positions, ours beside stock SGLang's own code."""
