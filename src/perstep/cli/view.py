"""The command that shows a log in a browser."""
