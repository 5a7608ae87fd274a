"""Asking a person at the terminal."""

from perstep.core.console import printable, stderr, typed


def pick(shown: str, question: str, letters: str) -> str:
    """Show a text, and ask until the answer is one of the letters."""
    stderr.print(f"\n{printable(shown)}\n")
    while (answer := typed(f"{question} [{'/'.join(letters)}] ").lower()) not in tuple(letters):
        pass
    return answer
