"""OpenAI's Completions and Chat APIs."""
