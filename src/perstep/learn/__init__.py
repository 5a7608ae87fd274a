"""Objectives, the training loop, and the folder that a run keeps."""

_BY_MODULE = {
    "objectives": ("policy_gradient", "cispo", "entropy", "barrier", "kl"),
    "critic": ("value_loss",),
    "heads": ("step_labels", "token_edits", "ranking", "redistribution"),
    "implicit": ("implicit", "dpo", "weighted_dpo"),
    "unpaired": ("kto", "outcome_kto"),
    "distillation": ("distill", "gated_distill"),
    "imitation": ("likelihood",),
    "bootstrapping": ("success_td", "q_learning"),
    "weighting": ("weighted_likelihood",),
    "bandit": ("bandit",),
    "mirroring": ("mirror",),
}
OBJECTIVES = {
    name: f"perstep.learn.{module}:{name}" for module, names in _BY_MODULE.items() for name in names
}

POLICY = "policy"
CRITIC = "perstep.learn.critic:value"
