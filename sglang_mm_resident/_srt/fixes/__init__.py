"""Faults of stock SGLang that we correct, one file for each."""
