# hetero-moe serve merged/ --config configs/cpu.yaml
version: 1
device: cpu
max_num_seqs: 8
max_model_len: 32768
# threads: 32  # by default, one for each physical core that the process may use
