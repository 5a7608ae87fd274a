# What this package exports. Each name is imported only when it is first used.

from .hooks import Hook as Hook
from .replies import words as words
from .simulated import CONTINUES as CONTINUES
from .simulated import FAILED as FAILED
from .simulated import SUCCEEDED as SUCCEEDED
from .simulated import Story as Story
