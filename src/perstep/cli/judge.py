"""The commands that judge steps and find where failures began."""
