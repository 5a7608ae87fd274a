"""A library's desk as tools: each episode gets its own instance.

    perstep run --env tools --set env.tools=examples/library.py:Library \
        --set env.data=examples/library.jsonl
"""


class Library:
    def __init__(self, books: dict[str, str | None]):
        """`books` is a column of the task: who has each title, or None if it is on the shelf."""
        self.books = books

    def state(self):
        """With this, an episode succeeds if it ends where the task's `actions` would."""
        return self.books

    def find(self, word: str) -> dict[str, str]:
        """Look up books, and who has them.

        Args:
            word: Any part of the title.
        """
        found = (title for title in self.books if word.lower() in title.lower())
        return {title: self.books[title] or "on the shelf" for title in found}

    def lend(self, title: str, reader: str) -> str:
        """Lend a book that is on the shelf."""
        if holder := self.books[title]:
            raise ValueError(f"{holder} has it")
        self.books[title] = reader
        return f"Lent to {reader}."

    def take_back(self, title: str) -> str:
        """Put a lent book back on the shelf."""
        if not self.books[title]:
            raise ValueError("it is on the shelf already")
        self.books[title] = None
        return "It is back."
