"""Gymnasium environments that are driven through skills, by name or from a program."""
