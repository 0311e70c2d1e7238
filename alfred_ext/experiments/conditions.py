"""The conditions of `alfred-ext compare`. Model sizes and the schedule come from its config."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from a2lctc.settings import Method
from alfred_ext.core.errors import UserError
from alfred_ext.training.settings import AgentSettings
from seq2seq.settings import Monitors


class Condition(NamedTuple):
    pm: Monitors
    segments: Method | None = None
    pose: bool = False
    pointer: bool = False
    stored_set_name: str | None = None
    """The name of a stored annotation set that replaces `segments`."""

    def apply_to(self, base_settings: AgentSettings, seed: int) -> AgentSettings:
        training_settings = replace(base_settings.training, seed=seed)
        model_settings = replace(base_settings.model, pm=self.pm, pose=self.pose, pointer=self.pointer)
        return replace(
            base_settings,
            model=model_settings,
            training=training_settings,
            segments=self.stored_set_name or self.segments or base_settings.segments,
        )


PAPER_CONDITIONS = {
    "none": Condition("none"),
    "time": Condition("time"),
    "subgoal": Condition("subgoal"),
    "uniform": Condition("subtask", "uniform"),
    "bpe": Condition("subtask", "bpe"),
    "a2lctc": Condition("subtask", "a2lctc"),
    "a2lctc-plus": Condition("subtask", "a2lctc-plus"),
}
CONDITIONS = PAPER_CONDITIONS | {
    "pose": Condition("none", pose=True),
    "pose-pointer": Condition("subtask", "a2lctc-plus", pose=True, pointer=True),
    "guided-unaligned": Condition("time", pose=True, pointer=True),
    "guided-uniform": Condition("subtask", "uniform", pose=True, pointer=True),
    "guided": Condition("subtask", "a2lctc-plus", pose=True, pointer=True),
}


def parse_condition(name: str, stored_sets: Collection[str]) -> Condition:
    """Parse a key of `CONDITIONS`, or a stored set as `SET`, `stored:SET` or `CONDITION:SET`."""
    if name in CONDITIONS:
        return CONDITIONS[name]
    prefix, _, set_name = ("stored", "", name) if name in stored_sets else name.partition(":")
    base_condition = Condition("subtask") if prefix == "stored" else CONDITIONS.get(prefix)
    if base_condition is None or base_condition.pm != "subtask" or set_name not in stored_sets:
        raise UserError(
            f"--conditions: no condition {name!r}; expected {', '.join(CONDITIONS)}, and SET, stored:SET or "
            f"guided:SET for a stored set ({', '.join(stored_sets) or 'there is none'})"
        )
    return base_condition._replace(segments=None, stored_set_name=set_name)
