"""Judges that read a trained reward model."""

JUDGES = {"reward_model": "perstep.judges.learned.reward_model:reward_model"}
