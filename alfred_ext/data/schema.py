"""The schema of the parts of `traj_data.json` that are read. Other keys are skipped.

`TrajectoryOutline` omits masks, frames and the scene (90% of the bytes). `TrajectoryDetails` includes them.
"""

from pathlib import Path
from typing import Annotated, Any, NoReturn, TypedDict

import msgspec
from msgspec import Meta, Struct

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import wrap_read_errors
from alfred_ext.data.masks import FRAME_SIZE

PixelCount = Annotated[int, Meta(ge=0, le=FRAME_SIZE * FRAME_SIZE)]


class Annotation(Struct, frozen=True, gc=False):
    goal: str = msgspec.field(name="task_desc")
    steps: tuple[str, ...] = msgspec.field(name="high_descs")


class TurkAnnotations(Struct, frozen=True):
    anns: tuple[Annotation, ...] = ()


class NamedAction(Struct, gc=False):
    action: str


class ActionTarget(Struct, rename="camel", frozen=True, gc=False):
    object_id: str = ""
    receptacle_object_id: str = ""


class OutlineAction(Struct, gc=False):
    discrete_action: NamedAction
    api_action: ActionTarget = ActionTarget()
    high_idx: int | None = None


class SubgoalType(Struct, gc=False):
    labels: str | list[str] = msgspec.field(name="action")
    """A list where another project has merged several subgoals into one."""

    @property
    def action(self) -> str:
        return self.labels if isinstance(self.labels, str) else "+".join(self.labels)


class OutlineSubgoal(Struct, gc=False):
    discrete_action: SubgoalType


class OutlinePlan(Struct):
    low_actions: list[OutlineAction]
    high_pddl: list[OutlineSubgoal] = []


class TrajectoryOutline(Struct):
    task_id: str
    task_type: str = ""
    plan: OutlinePlan | None = None
    turk_annotations: TurkAnnotations | None = None
    template: msgspec.Raw = msgspec.Raw()
    """Decoded lazily, since its schema varies between projects."""
    subtasks: msgspec.Raw = msgspec.Raw()


class SceneNumber(Struct):
    scene_num: int


class SceneOutline(Struct):
    scene: SceneNumber


class Scene(Struct):
    floor_plan: str
    scene_num: int
    init_action: dict[str, Any]
    object_poses: list[dict[str, Any]]
    object_toggles: list[dict[str, Any]]
    dirty_and_empty: bool


class TaskTargets(Struct):
    """The object types in the goal. Unused fields are empty."""

    object_target: Annotated[str, Meta(min_length=1)]
    parent_target: str
    mrecep_target: str
    toggle_target: str
    object_sliced: bool


class ActionArguments(Struct):
    mask: list[tuple[PixelCount, PixelCount]] | None = None


class DiscreteAction(Struct):
    action: str
    args: ActionArguments


class LowAction(Struct):
    discrete_action: DiscreteAction
    api_action: dict[str, Any]
    high_idx: int


class PlannedSubgoal(Struct):
    discrete_action: SubgoalType
    planner_action: dict[str, Any]


class Plan(Struct):
    low_actions: list[LowAction]
    high_pddl: list[PlannedSubgoal]


class Image(Struct, gc=False):
    image_name: str
    low_idx: int


class TrajectoryDetails(Struct):
    """The data that a simulator needs. Test trajectories have only `scene`."""

    scene: Scene
    plan: Plan | None = None
    pddl_params: TaskTargets | None = None
    images: list[Image] = []


class _Vector(TypedDict):
    x: float
    y: float
    z: float


class _CommandFields(TypedDict, total=False):
    action: Annotated[str, Meta(min_length=1)]
    objectId: str
    receptacleObjectId: str
    cleanObjectId: str
    location: Annotated[str, Meta(pattern=r"^loc(\|-?\d+){4}$")]
    moveMagnitude: float
    forceAction: bool
    x: float
    y: float
    z: float
    horizon: float
    rotation: float | _Vector


class _ObjectPose(TypedDict):
    objectName: str
    position: _Vector
    rotation: _Vector


class _ObjectToggle(TypedDict):
    objectType: str
    isOn: bool


class Command(dict[str, Any]):
    """A free-form simulator command. Required keys depend on the consumer, so they are checked on access."""

    __slots__ = ("location",)
    location: str

    def __missing__(self, key: str) -> NoReturn:
        raise UserError(f"{self.location}: missing required field `{key}`")


def validate_details(details: TrajectoryDetails, path: Path) -> None:
    """Check the types of the free-form objects in `details`, and replace its commands with `Command`s."""
    scene, plan, file_name = details.scene, details.plan or Plan([], []), str(path)
    with wrap_read_errors(f"{file_name}, scene.object_poses", "a list of poses"):
        msgspec.convert(scene.object_poses, list[_ObjectPose])
    with wrap_read_errors(f"{file_name}, scene.object_toggles", "a list of toggle states"):
        msgspec.convert(scene.object_toggles, list[_ObjectToggle])
    commands: list[Command] = []

    def wrap_command(fields: dict[str, Any], location: str) -> Command:
        commands.append(command := Command(fields))
        command.location = location
        return command

    scene.init_action = wrap_command(scene.init_action, f"{file_name}, scene.init_action")
    for index, low_action in enumerate(plan.low_actions):
        low_action.api_action = wrap_command(
            low_action.api_action, f"{file_name}, plan.low_actions[{index}].api_action"
        )
    for index, subgoal in enumerate(plan.high_pddl):
        location = f"{file_name}, plan.high_pddl[{index}].planner_action"
        subgoal.planner_action = wrap_command(subgoal.planner_action, location)
    try:  # One call is ten times as fast as the loop, which only locates the error.
        msgspec.convert(commands, list[_CommandFields])
    except msgspec.ValidationError:
        for command in commands:
            with wrap_read_errors(command.location, "a valid command"):
                msgspec.convert(command, _CommandFields)
        raise
