"""Placement rules, in our own short form or in KTransformers'. docs/configuration.md gives the grammar."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from hetero_moe.errors import InputError, first_problem, read_yaml
from hetero_moe.shipped import SHIPPED

log = logging.getLogger(__name__)

_OUR_RULES = SHIPPED / "optimize_rules"
# The endings of class names, as in DeepseekV3MoE or torch.nn.Linear, and the kinds of module that they mean.
_KINDS = {kind: kind for kind in ("Linear", "RMSNorm", "Attention", "MLP", "MoEGate", "MoE", "Experts", "Embedding")}
_KINDS = {"RotaryEmbedding": "Rotary", "SparseMoeBlock": "MoE", **_KINDS}
_CPU_OPS = ("KExpertsCPU", "KExpertsCPUW8A8", "KLinearCPUInfer")


class Node(NamedTuple):
    path: str
    kind: str


class _Match(BaseModel, extra="forbid"):
    name: re.Pattern[str] | None = None
    kind: str | None = Field(None, alias="class")


class _Replace(BaseModel, extra="forbid"):
    kind: str = Field("default", alias="class")
    kwargs: dict[str, Any] | None = None  # KTransformers swallows unknown ones, and so must we
    device: str | None = None  # some of its files have this, and it reads nothing from it


class _Entry(BaseModel, extra="forbid"):
    match: _Match
    device: str | None = None
    replace: _Replace | None = None
    recursive: bool = True


class _File(BaseModel, extra="forbid"):
    version: Literal[1, "1"] = 1
    rules: list[Any]


@dataclass(frozen=True)
class Rule:
    number: int
    name: re.Pattern[str] | None
    kind: str | None
    on_cpu: bool | None  # None: wherever it would be without a rule
    recursive: bool
    is_ours: bool

    def matches(self, node: Node) -> bool:
        return self.kind in (None, node.kind) and (self.name is None or bool(self.name.search(node.path)))


@dataclass(frozen=True)
class Rules:
    path: Path
    rules: tuple[Rule, ...]

    @property
    def names_an_accelerator(self) -> bool:
        return any(rule.on_cpu is False for rule in self.rules)

    def deciding(self, lineage: Sequence[Node]) -> Rule | None:
        """The rule that places the last of these nodes, each of which holds the next."""
        for node in lineage:  # KTransformers walks down the tree, and a rule can stop it
            if (first := next((rule for rule in self.rules if rule.matches(node)), None)) and not first.recursive:
                return first
        # Our rules place a module with all that it holds; KTransformers' place only what they match.
        for rule in self.rules:
            if any(rule.matches(node) for node in (lineage if rule.is_ours else lineage[-1:])):
                return rule
        return None


def _is_cpu(device: object) -> bool:
    if not (match := re.fullmatch(r"(cpu|npu|cuda|xpu)(?::(\d+))?", str(device).strip().lower())):
        raise ValueError(f"the device {device!r} is not cpu, npu or cuda")
    if int(match[2] or 0):
        raise ValueError(f"it puts modules on {device}, but rules cannot choose a card; use --pipeline-parallel-size")
    return match[1] == "cpu"


def _rule(number: int, raw: Any) -> Rule:
    entry = _Entry.model_validate(raw)
    name, named_class = entry.match.name, entry.match.kind
    if name is None and named_class is None:
        raise ValueError("match needs a name or a class")
    kind = named_class and next((kind for end, kind in _KINDS.items() if named_class.endswith(end)), "Unknown")
    if entry.replace is None and entry.device is not None:
        if kind == "Unknown":
            raise ValueError(f"the class {named_class!r} is not one of {', '.join(_KINDS)}")
        return Rule(number, name, kind, _is_cpu(entry.device), recursive=True, is_ours=True)
    if entry.replace is None or entry.device is not None:
        raise ValueError("it needs either device or, as in KTransformers, replace")
    options = entry.replace.kwargs or {}  # prefill_device is not read: streamed prefill is chosen by measuring
    on_cpu = _is_cpu(options["generate_device"]) if "generate_device" in options else None
    if options.get("generate_op") in _CPU_OPS:
        on_cpu = True
    return Rule(number, name, kind, on_cpu, entry.recursive, is_ours=False)


def read_rules(path: Path) -> Rules:
    if not path.exists() and (ours := next((each for each in _OUR_RULES.rglob("*") if each.name == path.name), None)):
        if len(path.parts) > 1:  # a bare name is the way to ask for ours
            log.info("%s does not exist; using our own rules of that name", path)
        path = ours
    raw = read_yaml(path)
    rules = []
    place = ""
    try:
        entries = raw if isinstance(raw, list) else _File.model_validate(raw or {}).rules
        for number, entry in enumerate(entries, 1):
            place = f"rule {number}: "
            rules.append(_rule(number, entry))
    except ValueError as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise InputError(f"{path}: {place}{problem}") from None
    return Rules(path, tuple(rules))
