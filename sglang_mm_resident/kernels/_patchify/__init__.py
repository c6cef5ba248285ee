"""Normalises uint8 frames and cuts them into the patches that a Qwen vision tower takes."""
