"""Testing a model's Python. `remote` and `tester` run inside the sandbox, and `suite` outside."""
