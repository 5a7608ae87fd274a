"""What chooses actions: chat templates, tool calls, local and server models, and their cost."""
