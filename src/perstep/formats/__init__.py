"""Logs in, data sets out.

`reading` leads the way in: `storage` turns files into records, `detect` gives each to one of the
`readers` or to a field map in `maps`, and those build its steps with `conversation`.
"""
