"""The owner of a step: what it holds, what it shares, and how many follow. No SGLang in here."""
