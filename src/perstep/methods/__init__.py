"""The published methods: each one's recipe as `NAME.toml`, and any code of its own as `NAME.py`.

Nothing in perstep imports this package, and it imports only what a user's own method could.
"""
