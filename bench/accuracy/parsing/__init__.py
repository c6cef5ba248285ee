"""Reads a response's answer: an option, a number or a phrase, or None. It never sees the key."""
