"""Running a model's code where it can do no harm."""

from perstep.envs.sandbox.runs import Kind, Megabytes, Run, Sandbox, SandboxError, Seconds, clipped

__all__ = ["Kind", "Megabytes", "Run", "Sandbox", "SandboxError", "Seconds", "clipped"]
