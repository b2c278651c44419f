# hetero-moe serve merged/ --config configs/atlas-300i-a2.yaml
# Any flag of `serve` can be a key. Flags on the command line win.
version: 1
device: npu
rules: DeepSeek-V3-Chat-300IA2-npu-serve.yaml  # a path, or the name of a file that we ship
max_num_seqs: 4                # one decode graph for each batch size up to this
max_num_batched_tokens: 4096   # a longer chunk reads each expert for more tokens, but delays other requests more
# max_model_len: 131072        # the card keeps room for one context, by default of 64K, and hot experts get the rest
# host: 0.0.0.0                # to accept other machines' requests; then set a key too
# api_key: change-me
