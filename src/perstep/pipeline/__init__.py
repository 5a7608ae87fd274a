"""Methods as TOML files: each is an ordered list of stages over shared parts."""
