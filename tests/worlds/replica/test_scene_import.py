"""Unit tests of the importer on synthetic input. `test_imported_scenes` compares its output with Unity."""

import numpy as np
import pytest

from alfred_ext.worlds.replica.collision import measure_distances
from alfred_ext.worlds.replica.geometry import compute_bounds, create_box, transform_points
from alfred_ext.worlds.replica.renderer.meshes import create_cube_mesh
from alfred_ext.worlds.replica.scene_import.box_cover import cover_with_boxes
from alfred_ext.worlds.replica.scene_import.project import compute_blob_id, load_manifest
from alfred_ext.worlds.replica.scene_import.scene_graph import SceneGraph
from alfred_ext.worlds.replica.scene_import.serialization import (
    expand_instances,
    parse_documents,
    read_integers,
)

GUID = "00000000000000001e00000000000000"
"""A guid that is also a valid number literal."""
YAML_HEADER = "%YAML 1.1\n%TAG !u! tag:unity3d.com,2011:\n"


def format_game_object(file_id, name, parent_id, x):
    return f"""--- !u!1 &{file_id}
GameObject:
  m_Name: {name}
  m_Layer: 8
  m_IsActive: 1
--- !u!4 &{file_id + 1}
Transform:
  m_GameObject: {{fileID: {file_id}}}
  m_LocalRotation: {{x: -0, y: 0.70710678, z: 0, w: 0.70710678}}
  m_LocalPosition: {{x: {x}, y: 0, z: 0}}
  m_LocalScale: {{x: 2, y: 2, z: 2}}
  m_Father: {{fileID: {parent_id}}}
  m_RootOrder: 0
"""


GAME_OBJECTS = format_game_object(10, "Table", 0, 0) + format_game_object(20, "Leg", 11, 1)
PREFAB_YAML = f"""{YAML_HEADER}{GAME_OBJECTS}--- !u!65 &30
BoxCollider:
  m_GameObject: {{fileID: 20}}
--- !u!114 &40
MonoBehaviour:
  m_GameObject: {{fileID: 10}}
  SecondaryProperties: 0700000008000000
  Points:
  - {{fileID: 21}}
"""


def format_scene(instance_class, source_key, object_key, instance_key):
    changes = [
        (11, "m_LocalPosition.x", 5, 0),
        (40, "Points.Array.data[1]", "", 101),
        (40, "Points.Array.size", 2, 0),
    ]
    modifications = "".join(
        f"""    - target: {{fileID: {target}, guid: {GUID},
        type: 3}}
      propertyPath: {path}
      value: {value}
      objectReference: {{fileID: {reference}}}
"""
        for target, path, value, reference in [*changes, (10, "Removed.x", 1, 0)]
    )
    return f"""{YAML_HEADER}--- !u!1001 &7
{instance_class}:
  m_Modification:
    m_TransformParent: {{fileID: 0}}
    m_Modifications:
{modifications}    m_RemovedComponents:
    - {{fileID: 30, guid: {GUID}, type: 3}}
  {source_key}: {{fileID: 100100000, guid: {GUID}, type: 3}}
--- !u!4 &8 stripped
Transform:
  {object_key}: {{fileID: 21, guid: {GUID}, type: 3}}
  {instance_key}: {{fileID: 7}}
{format_game_object(100, "Foot", 8, 1)}"""


@pytest.mark.parametrize(
    "keys",
    [
        ("PrefabInstance", "m_SourcePrefab", "m_CorrespondingSourceObject", "m_PrefabInstance"),
        ("Prefab", "m_ParentPrefab", "m_PrefabParentObject", "m_PrefabInternal"),
    ],
)
def test_expand_instances_applies_modifications(keys):
    prefabs = {GUID: parse_documents(PREFAB_YAML.encode())}
    graph = SceneGraph(expand_instances(parse_documents(format_scene(*keys).encode()), prefabs.__getitem__))
    _, table, leg, foot = graph.root.iterate_active()
    # Each parent transform rotates +x to -z and scales by 2.
    positions = np.array([node.matrix[:3, 3] for node in (table, leg, foot)])
    assert positions == pytest.approx(np.array([(5, 0, 0), (5, 0, -2), (1, 0, -2)]), abs=1e-6)
    script = table.get_component("MonoBehaviour")
    assert graph.get_nodes(script["Points"]) == [leg, foot]
    assert read_integers(script["SecondaryProperties"]) == [7, 8]
    assert leg.components == [] and prefabs[GUID] == parse_documents(PREFAB_YAML.encode())


def test_box_cover_of_a_hollow_box_contains_only_its_walls():
    cube, box = create_cube_mesh(1), create_box((0.13, 0, -1.2), (1.5, 0.87, 0.31))
    cover = cover_with_boxes(transform_points(box, cube.positions)[cube.triangles], 10)
    assert np.ravel(compute_bounds(cover)) == pytest.approx([0.13, 0, -1.2, 1.5, 0.87, 0.31], abs=0.003)
    directions = np.random.default_rng(0).normal(size=(500, 3))
    surface = directions / abs(directions).max(1, keepdims=True)
    assert measure_distances(cover, transform_points(box, surface)).min(1).max() < 0.003
    assert measure_distances(cover, transform_points(box, 0.9 * surface)).min() > 0.03


def test_blob_id_matches_git():
    assert compute_blob_id(b"hello\n") == "ce013625030ba8dba906f756967f9e9ca394464a"


def test_the_manifest_lists_each_room_and_the_settings_of_each_model_file():
    paths = {entry.path for entry in load_manifest().files}
    assert sum(path.endswith(".unity") for path in paths) == 120
    assert all(f"{path}.meta" in paths for path in paths if path.lower().endswith((".fbx", ".obj")))
