"""Judges that measure a step: by rollouts, by likelihoods, or by a rule."""
