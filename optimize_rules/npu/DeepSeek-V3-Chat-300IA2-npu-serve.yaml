# DeepSeek-V3 and R1 on one Atlas 300I A2. This is also the split that applies with no rule file.
# The first rule that matches a module, or anything that holds it, places it. See docs/configuration.md.
version: 1
rules:
  # With memory to spare, a layer's routed experts can run on the card: 11.3 GB each, in W8A8.
  # - match: {name: '^model\.layers\.(3|4)\.mlp\.experts$'}
  #   device: npu
  - match: {class: Experts}
    device: cpu
  - match: {class: Embedding}  # 1.9 GB, of which a token reads one row
    device: cpu
  - match: {name: '.'}  # attention, routers, shared experts, the three dense layers and the head: 17 GB
    device: npu
