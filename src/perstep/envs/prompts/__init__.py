"""A data set of prompts and reward functions, as TRL and verl take them."""
