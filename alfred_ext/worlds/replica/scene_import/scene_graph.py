"""The transform hierarchy of an expanded scene or prefab, and the types of its simulated objects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.transform import Rotation

from alfred_ext.worlds.replica.geometry import FloatArray, create_matrix
from alfred_ext.worlds.replica.scene_import.serialization import Components, Fields, read_vector

_NUMBERED_NAMES = """
1:Apple 2:AppleSliced 3:Tomato 4:TomatoSliced 5:Bread 6:BreadSliced 7:Sink 8:Pot 9:Pan 10:Knife 11:Fork
12:Spoon 13:Bowl 14:Toaster 15:CoffeeMachine 16:Microwave 17:StoveBurner 18:Fridge 19:Cabinet 20:Egg
21:Chair 22:Lettuce 23:Potato 24:Mug 25:Plate 26:TableTop 27:CounterTop 28:GarbageCan 32:StoveKnob 34:Cup
35:ButterKnife 36:PotatoSliced 39:Statue 40:LettuceSliced 44:Television 45:HousePlant 46:TissueBox
48:Painting 49:WateringCan 50:Laptop 51:RemoteControl 52:Box 53:Newspaper 56:KeyChain 58:CellPhone
59:CreditCard 60:Cloth 61:Candle 62:Toilet 63:Plunger 64:Bathtub 65:ToiletPaper 66:ToiletPaperHanger
67:SoapBottle 69:SoapBar 70:ShowerDoor 71:SprayBottle 72:ScrubBrush 73:ToiletPaperRoll 74:Lamp
75:LightSwitch 76:Bed 77:Book 78:AlarmClock 80:Pen 81:Pencil 82:Blinds 83:Mirror 84:TowelHolder 85:Towel
86:Watch 88:ArmChair 89:BaseballBat 90:BasketBall 91:Faucet 92:Boots 93:Glassbottle 94:DishSponge 95:Drawer
96:FloorLamp 97:Kettle 98:LaundryHamper 99:LaundryHamperLid 101:Ottoman 109:PaperTowelRoll 110:PepperShaker
112:SaltShaker 113:Safe 115:Sofa 117:Spatula 118:TeddyBear 119:TennisRacket 121:Vase 125:Footstool 126:Shelf
127:Dresser 128:Desk 129:NightStand 130:Pillow 132:Cart 133:ShowerGlass 134:DeskLamp 135:Window
136:BathtubBasin 137:SinkBasin 138:CD 139:Curtains 140:Poster 141:HandTowel 142:HandTowelHolder 143:Ladle
144:WineBottle
"""
OBJECT_TYPES = {int(pair.partition(":")[0]): pair.partition(":")[2] for pair in _NUMBERED_NAMES.split()}
"""Type names by their enum value in AI2-THOR 1.0.1: ALFRED's classes, `TableTop` and `NightStand`."""


SIMULATED_OBJECT_SCRIPT, DOOR_SCRIPT, SWITCH_SCRIPT, ATTACHMENT_SCRIPT = (
    "SimObjPhysics",
    "CanOpen",
    "CanToggle",
    "SpecificReceptacle",
)
_PICKUPABLE_PROPERTY = 3
_SCRIPTS = {
    "b439f6e4ef5714ee2a3643acf37b7a9d": SIMULATED_OBJECT_SCRIPT,
    "b9f742cdae0124730b5b59765384368a": DOOR_SCRIPT,
    "4fd556226fd294b1c845aae4efb365a1": SWITCH_SCRIPT,
    "79eff5a40665e46919a6afd7fe0b6d4f": ATTACHMENT_SCRIPT,
}


@dataclass(eq=False)
class Node:
    """A game object. Matrices are [4, 4]."""

    name: str
    layer: int
    is_active: bool
    position: FloatArray
    rotation: FloatArray
    scale: FloatArray
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)
    components: list[tuple[str, Fields]] = field(default_factory=list)
    """Class names, or script names for `MonoBehaviour`, with their fields."""
    matrix: FloatArray = field(default_factory=lambda: np.eye(4))
    """From local to world coordinates, as saved in the file."""
    world_rotation: FloatArray = field(default_factory=lambda: np.eye(3))

    def get_component(self, name: str) -> Fields | None:
        return next((fields for class_name, fields in self.components if class_name == name), None)

    def compose_local_matrix(
        self, position: FloatArray | None = None, rotation: FloatArray | None = None
    ) -> FloatArray:
        axes = (self.rotation if rotation is None else rotation) * self.scale
        return create_matrix(self.position if position is None else position, axes)

    def compute_matrix(self, local_overrides: Mapping["Node", FloatArray]) -> FloatArray:
        """Return the world matrix, with the local matrices of the nodes in `local_overrides` replaced."""
        if not local_overrides:
            return self.matrix
        local_matrix = local_overrides[self] if self in local_overrides else self.compose_local_matrix()
        return self.parent.compute_matrix(local_overrides) @ local_matrix if self.parent else local_matrix

    @property
    def object_type(self) -> str | None:
        """None for a game object that is not simulated, and empty for a type that ALFRED does not have."""
        fields = self.get_component(SIMULATED_OBJECT_SCRIPT)
        return None if fields is None else OBJECT_TYPES.get(int(fields["Type"]), "")

    @property
    def is_pickupable(self) -> bool:
        return (
            int((self.get_component(SIMULATED_OBJECT_SCRIPT) or {})["PrimaryProperty"])
            == _PICKUPABLE_PROPERTY
        )

    @property
    def pose(self) -> FloatArray:
        """A new world matrix without scale."""
        return create_matrix(self.matrix[:3, 3], self.world_rotation)

    def iterate_all(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.iterate_all()

    def list_meshes(self) -> list[tuple[str, int]]:
        """Return the guid and `fileID` of each mesh at or below this game object."""
        filters = (node.get_component("MeshFilter") for node in self.iterate_all())
        return [(fields["m_Mesh"].get("guid"), fields["m_Mesh"]["fileID"]) for fields in filters if fields]

    def iterate_active(self) -> Iterator["Node"]:
        if self.is_active:
            yield self
            for child in self.children:
                yield from child.iterate_active()


class SceneGraph:
    def __init__(self, components: Components) -> None:
        self.root = Node("", 0, True, np.zeros(3), np.eye(3), np.ones(3))
        self.render_settings: Fields = {}
        self._nodes: dict[int, Node] = {}
        transforms = {
            file_id: fields
            for file_id, (class_name, fields, _) in components.items()
            if class_name == "Transform"
        }
        quaternions = [read_vector(fields["m_LocalRotation"], "xyzw") for fields in transforms.values()]
        rotations = Rotation.from_quat(np.reshape(quaternions, (-1, 4))).as_matrix()
        for (file_id, fields), rotation in zip(transforms.items(), rotations, strict=True):
            object_id = fields["m_GameObject"]["fileID"]
            game_object = components[object_id].fields
            self._nodes[file_id] = self._nodes[object_id] = Node(
                str(game_object["m_Name"]),
                int(game_object["m_Layer"]),
                bool(int(game_object["m_IsActive"])),
                np.array(read_vector(fields["m_LocalPosition"])),
                rotation,
                np.array(read_vector(fields["m_LocalScale"])),
            )
        for file_id, fields in sorted(transforms.items(), key=lambda entry: int(entry[1]["m_RootOrder"])):
            node, parent_id = self._nodes[file_id], fields["m_Father"]["fileID"]
            node.parent = self._nodes.get(parent_id) if parent_id else self.root
            if node.parent:
                node.parent.children.append(node)
        for file_id, (class_name, fields, _) in components.items():
            if class_name == "RenderSettings":
                self.render_settings = fields
            elif class_name != "Transform" and (component_node := self.get_node(fields.get("m_GameObject"))):
                script_name = _SCRIPTS.get(fields.get("m_Script", {}).get("guid"))
                component_node.components.append((script_name or class_name, fields))
                self._nodes[file_id] = component_node
        self._update_matrices(self.root)

    def get_node(self, reference: Fields | None) -> Node | None:
        """Return the game object that `reference` identifies, directly or through one of its components."""
        return self._nodes.get(reference["fileID"]) if reference else None

    def get_nodes(self, references: list[Fields] | None) -> list[Node]:
        return [node for reference in references or () if (node := self.get_node(reference))]

    def _update_matrices(self, parent: Node) -> None:
        for child in parent.children:
            child.matrix = parent.matrix @ child.compose_local_matrix()
            child.world_rotation = parent.world_rotation @ child.rotation
            self._update_matrices(child)
