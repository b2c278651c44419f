"""What would make a model fit: when it is refused, reads its experts from the disk, or is left a short context.

Each remedy has been planned, and fits.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple, get_args

from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.convert.estimate import with_expert_type
from hetero_moe.logs import quietly
from hetero_moe.options import EngineOptions, MadeType
from hetero_moe.planning.card_layers import fewest_card_layers, movable_layers
from hetero_moe.planning.place_weights import int8_cache_refusal
from hetero_moe.planning.plan import Plan
from hetero_moe.planning.planner import Planner

AGENT_CONTEXT = 32768  # a coding agent's first request alone has up to 13,000 tokens
_LEAST_CONTEXT = 2048  # a shorter one is no remedy
_SMALLER_TYPES = ("Q4_K", "IQ4_XS", "Q3_K", "IQ3_XXS", "Q2_K", "IQ2_XXS", "IQ1_S")  # largest first
_FEW_SEQUENCES = 2

Changes = dict[str, int | str]  # of options


class Remedy(NamedTuple):
    changes: Changes
    plan: Plan
    file_type: str | None = None  # of the experts, if no flag can give them that type and so another file is needed

    @property
    def what(self) -> str:
        parts = [f"another file, whose experts are {self.file_type}"] if self.file_type else []
        parts += [_WORDS[name].format(value) for name, value in self.changes.items() if name in _WORDS]
        return " and ".join(parts)

    def __str__(self) -> str:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in self.changes.items())
        return f"{self.what} ({flags})" if flags else self.what


_WORDS = {
    "expert_type": "experts in {}",
    "device_expert_layers": "{} layers' experts on the card",
    "device_experts": "as many hot experts as fit",
    "max_model_len": "a context of {:,}",
    "max_num_seqs": "{} requests at once",
    "kv_cache_dtype": "an 8-bit KV cache",
    "speculation": "no drafter",
}


def remedies(
    planner: Planner, checkpoint: Checkpoint, options: EngineOptions, can_quantize: bool = False
) -> list[Remedy]:
    """For a plan that is refused, or that reads from the disk. Fewer bits come last, since they cost the most quality.
    A context is cut short only if the plan is refused and nothing else helps. `can_quantize` says that the weights at
    hand are floats."""
    with quietly():
        plan = planner.plan_of(checkpoint, options)
        is_refused = bool(plan.refusal)
        # Memory is not worth the context that the plan has now.
        context = _wanted_context(plan, options) if is_refused else min(plan.max_model_len, AGENT_CONTEXT)
        found = [
            _by_flags(planner, checkpoint, options, options.max_model_len or context, may_page=is_refused),
            _by_fewer_bits(planner, checkpoint, options, options.max_model_len or context, can_quantize),
        ]
        if is_refused and not found[0]:
            found.append(None if found[1] and options.max_model_len else _by_context(planner, checkpoint, options))
        return [remedy for remedy in found if remedy]


def for_agent(planner: Planner, checkpoint: Checkpoint, options: EngineOptions, plan: Plan) -> Remedy | None:
    """The flags, if any are needed, that give the context that was asked for, or else one that an agent can work in."""
    context = _wanted_context(plan, options)
    if not plan.refusal and plan.max_model_len >= context:
        return Remedy({}, plan)
    with quietly():
        return _by_flags(planner, checkpoint, options, context, may_page=plan.is_paged or bool(plan.refusal))


def with_int8_cache(planner: Planner, checkpoint: Checkpoint, options: EngineOptions) -> Plan | None:
    """None if the options have one already, or if it is not to be had or does not fit."""
    if not _may_have_int8_cache(planner, checkpoint, options):
        return None
    with quietly():
        plan = planner.plan_of(checkpoint, options.model_copy(update={"kv_cache_dtype": "int8"}))
    return None if plan.refusal else plan


def _may_have_int8_cache(planner: Planner, checkpoint: Checkpoint, options: EngineOptions) -> bool:
    return options.kv_cache_bits != 8 and not int8_cache_refusal(checkpoint.spec, planner.card)


def _wanted_context(plan: Plan, options: EngineOptions) -> int:
    return options.max_model_len or min(plan.footprint.max_model_len, options.kv_cache_tokens or AGENT_CONTEXT)


def _by_flags(
    planner: Planner, checkpoint: Checkpoint, options: EngineOptions, context: int, may_page: bool
) -> Remedy | None:
    """Gives up one thing after another, until the model fits with at least that context."""
    # By default the host's cache takes only a share of the spare memory, so the context may have to be named.
    lengths: list[Changes] = [{}] if options.max_model_len else [{}, {"max_model_len": context}]
    for changes in _sacrifices(planner, checkpoint, options):
        for length in lengths:
            remedy = _with_fitting_layers(planner, checkpoint, options, {**length, **changes})
            plan = remedy.plan
            if not plan.refusal and plan.max_model_len >= context and (may_page or not plan.is_paged):
                return remedy
            if plan.refusal or plan.max_model_len >= context:  # naming the context would not help
                break
    return None


def _sacrifices(planner: Planner, checkpoint: Checkpoint, options: EngineOptions) -> Iterator[Changes]:
    """Each has those before it too. The first has none."""
    spec = checkpoint.spec
    has_states = spec.has_states or bool(spec.freed_window)
    changes: Changes = {}
    yield changes
    if planner.card and options.device_experts not in ("auto", 0):
        yield (changes := changes | {"device_experts": "auto"})
    if has_states and options.max_num_seqs > _FEW_SEQUENCES:
        yield (changes := changes | {"max_num_seqs": _FEW_SEQUENCES})
    if _may_have_int8_cache(planner, checkpoint, options):
        yield (changes := changes | {"kv_cache_dtype": "int8"})
    if spec.runs_draft_model and options.speculation == "auto":
        yield changes | {"speculation": "ngram"}


def _with_fitting_layers(planner: Planner, checkpoint: Checkpoint, options: EngineOptions, changes: Changes) -> Remedy:
    """With those changes, and with another number of layers on the card if that is what it takes."""
    options = options.model_copy(update=changes)
    placed = planner.placed(checkpoint, options)

    def with_layers(count: int) -> Plan:
        return planner.plan(placed, options.model_copy(update={"device_expert_layers": count}))

    plan = planner.plan(placed, options)
    asked = options.device_expert_layers
    is_tried = asked == "auto" and not options.rules and not options.expert_cache  # `auto` has looked for a number
    if not planner.card or is_tried or not (plan.refusal or plan.is_paged):
        return Remedy(changes, plan)
    if asked != "auto" and asked > 0 and plan.refusal:  # as near to the number asked for as the card allows
        counts = range(min(asked, len(movable_layers(placed, planner.parallel))))
        count = max(0, bisect.bisect_left(counts, True, key=lambda count: bool(with_layers(count).refusal)) - 1)
    else:
        count = fewest_card_layers(placed, options, planner.parallel, planner.card, planner.machine) or 0
        if not count:
            return Remedy(changes, plan)
    return Remedy({"device_expert_layers": count, **changes}, with_layers(count))


def _by_fewer_bits(
    planner: Planner, checkpoint: Checkpoint, options: EngineOptions, context: int, can_quantize: bool
) -> Remedy | None:
    """With all experts in memory. A type that can be made here beats one that must be fetched."""
    # Experts that are spread over the cards are held as int8, unless the card reads their own type.
    types = ("W4A8", "Q4_K") if planner.parallel.spreads_experts else _SMALLER_TYPES
    made = [type for type in types if can_quantize and type in get_args(MadeType)]
    unquantized: Changes = {"quantization": "auto"} if options.quantization == "none" else {}
    for type in dict.fromkeys([*made, *types]):
        smaller = with_expert_type(checkpoint, type)
        if smaller.nbytes >= checkpoint.nbytes or _exceeds_all_memory(planner, smaller):
            continue
        if remedy := _by_flags(planner, smaller, options, context, may_page=False):
            if type in made:
                return Remedy({"expert_type": type, **unquantized, **remedy.changes}, remedy.plan)
            return Remedy(unquantized | remedy.changes, remedy.plan, file_type=type)
    return None


def _exceeds_all_memory(planner: Planner, checkpoint: Checkpoint) -> bool:
    """It spares the plans that could not fit. Other hosts' memory is not known here."""
    machine, ranks = planner.machine, planner.parallel
    card_bytes = machine.card[0] if machine.card else 0
    return ranks.size == 1 and sum(weight.nbytes for weight in checkpoint.experts) > machine.available + card_bytes


def _by_context(planner: Planner, checkpoint: Checkpoint, options: EngineOptions) -> Remedy | None:
    """The last resort: as much of the context as can be had."""
    free = options.model_copy(update={"max_model_len": None, "kv_cache_tokens": None})
    *_, all_sacrifices = _sacrifices(planner, checkpoint, free)
    roomiest = _with_fitting_layers(planner, checkpoint, free, all_sacrifices).plan
    longest = min(roomiest.max_model_len, _wanted_context(roomiest, options))
    least = min(_LEAST_CONTEXT, checkpoint.spec.max_model_len)
    remedy = _by_flags(planner, checkpoint, free, max(least, longest), may_page=True)
    if not remedy:
        return None
    length = min(remedy.plan.max_model_len, options.max_model_len or remedy.plan.max_model_len)
    pool: Changes = {"kv_cache_tokens": length} if options.kv_cache_tokens else {}
    changes = {**remedy.changes, "max_model_len": length, **pool}
    plan = planner.plan_of(checkpoint, options.model_copy(update=changes))
    return None if plan.refusal else Remedy(changes, plan)
