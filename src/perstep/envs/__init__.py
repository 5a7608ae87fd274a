"""The environments that come with perstep."""

BUILTIN = {"frozen-lake": "perstep.envs.frozen_lake:FrozenLake"}
