# Kimi-K2 and K2.5 on one Atlas 300I A2. Names have no `language_model.` before them.
# The first rule that matches a module, or anything that holds it, places it. See docs/configuration.md.
version: 1
rules:
  # With memory to spare, a layer's routed experts can run on the card: 16.9 GB each, in W8A8.
  # - match: {name: '^model\.layers\.1\.mlp\.experts$'}
  #   device: npu
  - match: {class: Experts}
    device: cpu
  - match: {class: Embedding}
    device: cpu
  - match: {name: '.'}
    device: npu
