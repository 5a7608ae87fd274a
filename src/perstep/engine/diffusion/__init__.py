"""A `diffusers` model as an engine: a step reads one latent, and draws the next from a Gaussian."""
