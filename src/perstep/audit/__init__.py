"""Judges and estimators, scored against the truth."""
