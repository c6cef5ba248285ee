"""One attention for a whole step: decode rows, the prefixes that they share, and prompt pieces."""
