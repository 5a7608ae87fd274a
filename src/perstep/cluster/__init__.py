"""Spreading a run over the processes of a Ray cluster."""
