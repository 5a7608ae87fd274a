"""One module a format, each with `matches` and `episodes`.

`spans` and `span_messages` are no formats, but the parts of `otel`.
"""
