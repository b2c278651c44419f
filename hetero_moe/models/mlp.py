"""The two kinds of feed-forward block: dense, and routed experts with an optional shared one."""

from collections.abc import Callable
from typing import Generic

from hetero_moe.devices.interface import Routing, T
from hetero_moe.models.loader import Loader, unchanged
from hetero_moe.weights.config import ModelConfig
from hetero_moe.weights.layout import PROJECTIONS


class Mlp(Generic[T]):
    def __init__(self, load: Loader[T], suffix: str = "") -> None:
        self.device = load.device
        self.gate, self.up, self.down = (load.linear(f"ffn_{x}{suffix}") for x in PROJECTIONS)

    def __call__(self, x: T, residual: T) -> T:
        return self.down(self.device.swiglu(self.gate(x), self.up(x)))


def routing(config: ModelConfig) -> Routing:
    groups, kept_groups = config.groups
    return Routing(
        k=config.num_experts_per_tok,
        sigmoid=config.scoring_func == "sigmoid",
        groups=groups,
        kept_groups=kept_groups,
        group_votes=2 if config.topk_method == "noaux_tc" else 1,
        normalize=config.norm_topk_prob,
        factor=config.routed_scaling_factor,
    )


class Routed(Generic[T]):
    def __init__(self, load: Loader[T]) -> None:
        device = load.device
        self.router = load.linear("ffn_gate_inp")
        self.route = device.load_routing(routing(load.config), load.get("exp_probs_b"))
        self.experts = device.load_experts(*(load[f"ffn_{x}_exps"] for x in PROJECTIONS))
        # Only in a folder merged from a smoothed or rotated checkpoint: see convert/pairing.py.
        self.own_norm = load.norm("ffn_exps_norm") if "ffn_exps_norm" in load else None
        turns = (load.checkpoint.weights.get(name) for name in ("experts_in", "experts_out"))
        self.turn_in, self.turn_out = (device.load_linear(turn) if turn else unchanged for turn in turns)

    def submit(self, x: T, residual: T) -> Callable[[], T]:
        x = self.own_norm(self.turn_in(residual)) if self.own_norm else x
        wait = self.experts.submit(x, *self.route(self.router(x)))
        return lambda: self.turn_out(wait())


class Moe(Generic[T]):
    def __init__(self, load: Loader[T]) -> None:
        self.device, self.width = load.device, load.config.hidden_size
        self.routed = Routed(load) if "ffn_up_exps" in load else None  # CPU experts are on one rank alone
        self.shared = Mlp(load, "_shexp") if "ffn_up_shexp" in load else None
        self.shared_gate = load.linear("ffn_gate_inp_shexp") if "ffn_gate_inp_shexp" in load else None

    def __call__(self, x: T, residual: T) -> T:
        """`x` is the norm of `residual`."""
        wait = self.routed.submit(x, residual) if self.routed else None
        if self.shared is None:
            return wait() if wait else self.device.zeros(x, self.width)
        shared = self.shared(x, residual)  # on an accelerator, while the CPU does the routed ones
        if self.shared_gate:
            shared = self.device.sigmoid_gate(shared, self.shared_gate(x))
        return self.device.add(wait(), shared) if wait else shared
