"""Checking the mathematics that a step states. Text is parsed, and never evaluated as code."""
