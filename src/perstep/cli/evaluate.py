"""The command that measures a log."""
