"""What chooses actions: chat templates, tool calls, and the policy on the local engine."""
