"""The ways in which models write a tool call. Each reads a call, writes one, and gives the grammar that forces one."""
