"""Asks an OpenAI-style server a benchmark's questions, scores the responses and compares runs.

tasks/ loads questions, client.py and runner.py collect responses, results.py stores them,
parsing/ reads the answer out of each, and scoring.py and compare.py report. See docs/accuracy.md.
"""
