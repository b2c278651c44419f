"""Making plans for one machine."""

from dataclasses import dataclass

from hetero_moe import _kernels
from hetero_moe.checkpoints.checkpoint import Checkpoint
from hetero_moe.checkpoints.drafts import without_drafter
from hetero_moe.devices.card.traits import Card
from hetero_moe.options import EngineOptions
from hetero_moe.placement.parallel import Parallel
from hetero_moe.planning.card_layers import count_card_layers, with_card_layers
from hetero_moe.planning.machine import Machine
from hetero_moe.planning.place_weights import place
from hetero_moe.planning.plan import Plan, make_plan
from hetero_moe.planning.sizing import OptionsT, with_requests_for_card, with_step_for_host


@dataclass(frozen=True)
class Planner:
    """All that a plan depends on besides the weights and the options."""

    parallel: Parallel
    card: Card | None
    machine: Machine
    context: _kernels.Context

    def with_defaults(self, checkpoint: Checkpoint, options: OptionsT) -> OptionsT:
        """With the defaults that depend on the model and the machine."""
        if self.card:
            return with_requests_for_card(options, checkpoint.spec, self.machine.card)
        return with_step_for_host(options, checkpoint, self.machine.threads, self.machine.available)

    def placed(self, checkpoint: Checkpoint, options: EngineOptions) -> Checkpoint:
        if not options.wants_drafter:  # a remedy may have turned it off since it was added
            checkpoint = without_drafter(checkpoint)
        return place(checkpoint, options, self.parallel, self.card, self.context)

    def plan(self, placed: Checkpoint, options: EngineOptions) -> Plan:
        count = count_card_layers(placed, options, self.parallel, self.card, self.machine)
        moved = with_card_layers(placed, self.parallel, count)
        return make_plan(moved, options, self.parallel, self.card, self.machine)

    def plan_of(self, checkpoint: Checkpoint, options: EngineOptions) -> Plan:
        """For a checkpoint that has not been placed yet."""
        return self.plan(self.placed(checkpoint, options), options)
