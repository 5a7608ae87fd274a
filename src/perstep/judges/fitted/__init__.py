"""Judges fitted to labelled steps, here in seconds or by others, and what to label next."""
