# KTransformers' layout works as it is, so your ~/.ktransformers/config.yaml can be passed to --config.
server:
  ip: 127.0.0.1
  port: 10002
model:
  cache_lens: 20480     # --kv-cache-tokens
  max_new_tokens: 1024  # the default and the ceiling of a request's max_tokens
  use_cuda_graph: true  # false is --enforce-eager
async_server:
  max_batch_size: 4     # --max-num-seqs
attn:
  page_size: 128        # KTransformers ships 256, which the NPU cannot take
  chunk_size: 16384     # --max-num-batched-tokens
