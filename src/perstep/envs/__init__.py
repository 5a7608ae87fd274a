"""The environments that come with perstep."""

BUILTIN = {
    "agent": "perstep.serve.agent:AgentEnv",
    "apis": "perstep.envs.apis:Apis",
    "code": "perstep.envs.code:Code",
    "dialogue": "perstep.envs.dialogue:Dialogue",
    "frozen-lake": "perstep.envs.frozen_lake:FrozenLake",
    "gem": "perstep.envs.adapters.gem:Gem",
    "gymnasium": "perstep.envs.adapters.gymnasium:Gymnasium",
    "math": "perstep.envs.math:Math",
    "openenv": "perstep.envs.adapters.openenv:OpenEnv",
    "reasoning-gym": "perstep.envs.adapters.reasoning_gym:ReasoningGym",
    "retry": "perstep.envs.retry:Retry",
    "search": "perstep.envs.search:Search",
    "shell": "perstep.envs.shell:Shell",
    "textarena": "perstep.envs.adapters.textarena:TextArena",
    "textworld": "perstep.envs.adapters.textworld:TextWorld",
    "tools": "perstep.envs.tools:Tools",
}
