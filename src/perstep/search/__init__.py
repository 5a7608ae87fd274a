"""Steering a frozen model: propose, score, select and revise, under one budget.

A strategy is an `async def` that is given the `Search` of `core`, and may use `moves` and
`objections`. Behind that protocol, `driver` plays tasks, `session` runs one search, `episodes` and
`replies` take its steps, `scoring` asks its judges, `reveal` hides verdicts and `lockstep` orders
its branches. `costs` and `person` serve the `gates`. The other modules are strategies.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
