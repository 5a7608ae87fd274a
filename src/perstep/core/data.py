"""Data."""

POLICY = "policy"
