"""The record, the protocols, the settings and the small tools that every package shares."""
