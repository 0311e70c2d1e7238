"""Parse Unity's YAML files, and expand nested prefab instances into one flat set of components."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import ryml

Fields = dict[str, Any]

_HEADER_PATTERN = re.compile(rb"^--- !u!\d+ &(-?\d+)( stripped)?\r?\n(\w+):", re.MULTILINE)
_DIRECTIVE_PATTERN = re.compile(rb"^%.*\n", re.MULTILINE)
_HEXADECIMAL_PATTERN = re.compile(rb"(guid: |SecondaryProperties: |SpecificTypes: )([0-9a-f]+)")
_INSTANCE_CLASSES = ("Prefab", "PrefabInstance")
_RETAINED_CLASSES = frozenset(
    "GameObject Transform MeshFilter MeshRenderer BoxCollider SphereCollider CapsuleCollider "  # noqa: SIM905
    "MeshCollider Light ReflectionProbe MonoBehaviour RenderSettings".split()
)
_FILE_ID_MASK = 2**63 - 1
_ARRAY_ELEMENT_PATTERN = re.compile(r"\.Array\.data\[(\d+)\]")


class Document(NamedTuple):
    class_name: str
    fields: Fields
    is_stripped: bool
    """A stripped document is a placeholder for an object inside a prefab instance."""


Components = dict[int, Document]


def parse_yaml(content: bytes) -> Fields:
    """Parse one YAML mapping. Hexadecimal values stay strings even if they look like numbers."""
    tree = ryml.parse_in_arena(_HEXADECIMAL_PATTERN.sub(rb'\1"\2"', content))
    return msgspec.json.decode(ryml.emit_json(tree))


def parse_documents(content: bytes) -> dict[int, Document]:
    """Return the documents of a scene, prefab or material by `fileID`."""
    documents = {}
    for key, fields in parse_yaml(
        _HEADER_PATTERN.sub(rb"\3 \1\2:", _DIRECTIVE_PATTERN.sub(b"", content))
    ).items():
        class_name, file_id, *flags = key.split()
        documents[int(file_id)] = Document(class_name, fields, bool(flags))
    return documents


def read_vector(fields: Fields, keys: str = "xyz") -> list[float]:
    return [float(fields[key]) for key in keys]


def read_integers(value: object) -> list[int]:
    """Decode an array of enum values, which Unity writes as little-endian hexadecimal."""
    if isinstance(value, list):
        return [int(element) for element in value if not isinstance(element, dict)]
    content = bytes.fromhex(str(value or ""))
    return [int.from_bytes(content[start : start + 4], "little") for start in range(0, len(content), 4)]


def expand_instances(documents: Components, load_prefab: Callable[[str], Components]) -> Components:
    """Expand the prefab instances in `documents`. `load_prefab` maps a guid to its expanded components."""
    aliases = {
        (
            _get_versioned_field(document.fields, "m_PrefabInstance", "m_PrefabInternal")["fileID"],
            _get_versioned_field(document.fields, "m_CorrespondingSourceObject", "m_PrefabParentObject")[
                "fileID"
            ],
        ): file_id
        for file_id, document in documents.items()
        if document.is_stripped
    }
    components = {
        file_id: document
        for file_id, document in documents.items()
        if document.class_name in _RETAINED_CLASSES and not document.is_stripped
    }
    for instance_id, (class_name, fields, _) in documents.items():
        source = (
            _get_versioned_field(fields, "m_SourcePrefab", "m_ParentPrefab")
            if class_name in _INSTANCE_CLASSES
            else {}
        )
        if guid := source.get("guid"):
            components |= _instantiate_prefab(
                load_prefab(guid), instance_id, fields["m_Modification"], aliases
            )
    return components


def _get_versioned_field(fields: Fields, current_name: str, legacy_name: str) -> Fields:
    """Return the field under either name. The project mixes prefab formats from before and after 2018.3."""
    return fields.get(current_name) or fields[legacy_name]


def _instantiate_prefab(
    prefab: Components, instance_id: int, modification: Fields, aliases: dict[tuple[int, int], int]
) -> Components:
    def map_id(source_id: int) -> int:
        return aliases.get((instance_id, source_id)) or (instance_id ^ source_id) & _FILE_ID_MASK

    def copy_value(value: Any) -> Any:
        if isinstance(value, list):
            return [copy_value(element) for element in value]
        if not isinstance(value, dict):
            return value
        if "fileID" in value:
            return value if "guid" in value or not value["fileID"] else {"fileID": map_id(value["fileID"])}
        return {key: copy_value(element) for key, element in value.items()}

    removed_ids = {reference["fileID"] for reference in modification["m_RemovedComponents"] or ()}
    components = {
        map_id(source_id): Document(class_name, copy_value(fields), False)
        for source_id, (class_name, fields, _) in prefab.items()
        if source_id not in removed_ids
    }
    for class_name, fields, _ in components.values():
        if class_name == "Transform" and not fields["m_Father"]["fileID"]:
            fields["m_Father"] = modification["m_TransformParent"]
    # An array's size is applied before its elements, regardless of the order in the file.
    changes = modification["m_Modifications"] or ()
    for change in sorted(changes, key=lambda change: not change["propertyPath"].endswith(".Array.size")):
        if target := components.get(map_id(change["target"]["fileID"])):
            value = change["objectReference"] if change["value"] in (None, "") else change["value"]
            _set_property(target.fields, change["propertyPath"], value)
    return components


def _set_property(container: Any, property_path: str, value: Any) -> None:
    """Set `property_path` in `container` to `value`. Like Unity, ignore a property that does not exist."""
    is_size = property_path.endswith(".Array.size")
    *parent_keys, last_key = (
        int(key) if key.isdigit() else key
        for key in _ARRAY_ELEMENT_PATTERN.sub(r".\1", property_path.removesuffix(".Array.size")).split(".")
    )
    try:
        for key in parent_keys:
            container = container[key]
        if is_size:
            elements = container.get(last_key) or []
            elements = read_integers(elements) if isinstance(elements, str) else elements
            container[last_key] = [*elements, *({"fileID": 0} for _ in range(int(value)))][: int(value)]
        else:
            container[last_key] = value
    except (KeyError, IndexError, TypeError):
        return
