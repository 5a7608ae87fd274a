"""A tool for a judge that checks a claim by computing it."""

from perstep.envs.sandbox import Sandbox


def run_python(code: str) -> str:
    """Run a Python program, with no network, and return what it prints."""
    return Sandbox().run(["python3", "-u", "main.py"], files={"main.py": code}).shown
