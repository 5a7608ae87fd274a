"""The record, the protocols, the settings and the small tools that every package shares."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
