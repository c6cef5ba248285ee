"""Decode attention in which the rows that share a prefix read its keys together."""
