"""From requests in token ids to sampled tokens: scheduler, runner, sampler, and the process that holds them."""
