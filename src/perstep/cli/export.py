"""The command that turns a log into training data."""
