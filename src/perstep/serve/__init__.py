"""An OpenAI-compatible endpoint that records episodes, and agents that call it."""
