"""From any provider's messages to steps."""
