"""Judges that measure a step: by rollouts, by likelihoods, or by a rule."""

_MODULES = {
    "monte_carlo": "monte_carlo prover",
    "completing": "completions",
    "consensus": "consensus",
    "accuracy": "accuracy",
    "likelihood": "answer_logprob info_gain follow_up confidence",
    "consistency": "self_consistency",
    "gradients": "attribution memory_attribution verdict_attribution",
    "teacher_forcing": "teacher_forcing",
    "form": "outline key_steps",
    "world": "world_outcome",
    "formal.judge": "formal",
    "calls": "call_match",
    "evidence": "retrieval_gain waypoints",
    "counts": "step_count",
    "users": "next_message reaction",
}

JUDGES: dict[str, str] = {
    name: f"{__name__}.{module}:{name}"
    for module, names in _MODULES.items()
    for name in names.split()
}
