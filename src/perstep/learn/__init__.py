"""Objectives, the training loop, and the folder that a run keeps."""

OBJECTIVES = {
    name: f"perstep.learn.objectives:{name}"
    for name in ("policy_gradient", "cispo", "entropy", "barrier", "kl")
} | {"value_loss": "perstep.learn.critic:value_loss"}

CRITIC = "perstep.learn.critic:value"
