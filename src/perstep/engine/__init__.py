"""Sampling and scoring on a prefix tree, so that every shared token is computed once."""
