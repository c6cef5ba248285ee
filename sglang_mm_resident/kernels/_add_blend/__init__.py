"""Adds to each row a weighted sum of a table's rows: interpolated position embeddings."""
