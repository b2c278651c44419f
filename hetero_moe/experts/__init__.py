"""The offload policy: where routed experts are held, and where each step computes them."""
