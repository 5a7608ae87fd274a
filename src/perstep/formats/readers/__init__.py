"""One module a format, each with `matches` and `episodes`. Traces take three."""
