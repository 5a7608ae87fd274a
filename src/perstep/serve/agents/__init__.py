"""The ways to run a user's agent: on a thread, in a process of Python, or as a command."""
