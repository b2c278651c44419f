# hetero-moe plan MODEL --hardware desktop-24gb-gpu
# A 16-core Zen 4 desktop with 128 GB and a card like the RTX 4090. These are estimates.
version: 1
threads: 16
memory_gb: 128       # of its 137, leaving some for the desktop
read_gb_s: 83        # in theory, from 2 channels of DDR5-5200
disk_read_gb_s: 7    # a PCIe 4 NVMe drive, for a model that does not fit
int8_gmac_s: 4500    # about 280 for each core, with AVX-512 VNNI at a desktop's clock
card: cuda
card_memory_gb: 24.5 # of its 25.7, less the driver's and the display's
card_read_gb_s: 1008
