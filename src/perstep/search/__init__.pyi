# What this package exports. Each name is imported only when it is first used.

from .core import Search as Search
from .moves import next_turn as next_turn
