"""Logs in, data sets out."""
