# Qwen3-235B-A22B and Qwen3-30B-A3B on one Atlas 300I A2.
# The first rule that matches a module, or anything that holds it, places it. See docs/configuration.md.
version: 1
rules:
  # With memory to spare, a layer's routed experts can run on the card: 2.4 GB each for Qwen3-235B, in W8A8.
  # - match: {name: '^model\.layers\.[0-7]\.mlp\.experts$'}
  #   device: npu
  - match: {class: Experts}
    device: cpu
  - match: {class: Embedding}
    device: cpu
  - match: {name: '.'}
    device: npu
