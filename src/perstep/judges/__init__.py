"""Feedback on steps."""
