"""What the HTTP layer and `LLM` share: jobs, replies, and the engine's process with its client and its health."""
