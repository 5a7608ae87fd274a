"""Judges that read a trained reward model."""

JUDGES = {
    name: f"perstep.judges.learned.reward_model:{name}"
    for name in ("reward_model", "success_chance", "token_rewards")
}
