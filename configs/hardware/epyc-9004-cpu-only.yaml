# hetero-moe plan MODEL --hardware epyc-9004-cpu-only
# One 64-core Zen 4 EPYC with 768 GB and no card. These are estimates.
version: 1
threads: 62
numa_nodes: 1
memory_gb: 800
read_gb_s: 460      # in theory, from 12 channels of DDR5-4800
int8_gmac_s: 13600  # about 210 for each core, with AVX-512 VNNI
