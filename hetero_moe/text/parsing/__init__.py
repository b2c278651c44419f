"""From a reply's tokens to its reasoning, text and tool calls, as they stream."""
