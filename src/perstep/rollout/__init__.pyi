# What this package exports. Each name is imported only when it is first used.

from .advised_steps import advice as advice
from .advised_steps import unprompted as unprompted
from .branch_points import before_uncertain as before_uncertain
from .branch_points import best_first as best_first
from .branch_points import numbered_steps as numbered_steps
from .branch_points import origin as origin
from .branch_points import uncertainty as uncertainty
from .groups import Rollouts as Rollouts
from .guidance import LEARNED as LEARNED
from .guidance import instructed as instructed
from .guidance import learned as learned
from .guidance import likeness as likeness
from .guidance import noted as noted
from .guidance import situation as situation
from .plan import Plan as Plan
from .tasks import Task as Task
