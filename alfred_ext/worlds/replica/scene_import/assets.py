"""Convert the meshes, materials and textures of the imported rooms as Unity does, each once."""

import io
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import assimp_py
import numpy as np
from boltons.cacheutils import LRU
from PIL import Image
from scipy.spatial import ConvexHull

from alfred_ext.worlds.replica.geometry import FloatArray, transform_points
from alfred_ext.worlds.replica.renderer.meshes import Mesh, create_cube_mesh, create_quad_mesh
from alfred_ext.worlds.replica.renderer.shader import MATERIAL_TYPE, MIRROR_MODE, MaterialLibrary
from alfred_ext.worlds.replica.renderer.textures import Texels, build_mipmaps
from alfred_ext.worlds.replica.scene_import.project import UnityProject
from alfred_ext.worlds.replica.scene_import.serialization import (
    Fields,
    parse_documents,
    parse_yaml,
    read_vector,
)

_MAX_TEXTURE_SIDE = 512
_BUILT_IN_GUID = "0000000000000000e000000000000000"
_CUBE_ID, _SPHERE_ID, _PLANE_ID, _QUAD_ID = 10202, 10207, 10209, 10210
_MIRROR_SHADER_GUID = "257a8b4d70710924f88ec03f5c74c396"
_CACHED_MODEL_FILE_COUNT = 100
_HELPER_MARKER = "_$AssimpFbx$_"
"""Assimp stores each of a node's pivots and geometric transforms as an ancestor with such a suffix."""
_GEOMETRIC_HELPERS = ("GeometricTranslation", "GeometricRotation", "GeometricScaling")
_MESH_CLASS_ID = 43
_OBJ_LINES_AND_NAMES = re.compile(rb"^[lo] .*$", re.MULTILINE)
_ASSIMP_FLAGS = (
    assimp_py.Process_Triangulate
    | assimp_py.Process_JoinIdenticalVertices
    | assimp_py.Process_GenNormals
    | assimp_py.Process_SortByPType
)


class AssetLibrary:
    def __init__(self, project: UnityProject) -> None:
        self.project = project
        self.meshes: list[Mesh] = []
        self.materials: list[np.void] = []
        self._model_files: LRU = LRU(_CACHED_MODEL_FILE_COUNT, on_miss=self._read_model_file)
        self._mesh_indices: dict[tuple[str | None, int], list[int]] = {}
        self._material_indices: dict[str | None, int] = {}
        self._textures: dict[str, tuple[int, int]] = {}
        self._texels: list[Texels] = [np.zeros(1, np.uint32)]

    def add_mesh(self, mesh: Mesh) -> int:
        self.meshes.append(mesh)
        return len(self.meshes) - 1

    def load_mesh(self, reference: Fields) -> list[int]:
        """Return the indices of the sub-meshes. A broken `reference` has none, as in Unity."""
        key = guid, file_id = reference.get("guid"), reference["fileID"]
        if key not in self._mesh_indices:
            if guid == _BUILT_IN_GUID:
                meshes = _create_built_in_mesh(file_id)
            else:
                path = self.project.find_path(guid)
                meshes = self._model_files[path].get(file_id, []) if path else []
            self._mesh_indices[key] = [self.add_mesh(mesh) for mesh in meshes]
        return self._mesh_indices[key]

    def load_material(self, reference: Fields) -> int:
        guid = reference.get("guid")
        if guid not in self._material_indices:
            self._material_indices[guid] = len(self.materials)
            self.materials.append(self._read_material(self.project.find_path(guid)))
        return self._material_indices[guid]

    def pack_materials(self) -> MaterialLibrary:
        return MaterialLibrary(np.array(self.materials, MATERIAL_TYPE), np.concatenate(self._texels))

    def read_mesh_names(self, guid: str) -> dict[int, str]:
        """Return the names of a model file's meshes, by `fileID`."""
        return _list_mesh_names(self._read_importer(str(self.project.find_path(guid))))

    def _read_importer(self, path: str) -> Fields:
        return parse_yaml(self.project.read_file(f"{path}.meta"))["ModelImporter"]

    def _read_model_file(self, path: str) -> dict[int, list[Mesh]]:
        return _decode_model_file(
            self.project.read_file(path), PurePath(path).suffix, self._read_importer(path)
        )

    def _read_material(self, path: str | None) -> np.void:
        """Convert the material at `path`, or return Unity's default if it is not a `.mat` file."""
        material = np.zeros(1, MATERIAL_TYPE)[0]
        material["color"], material["smoothness"] = 1, 0.5
        if not (path and path.endswith(".mat")):
            return material
        (document,) = parse_documents(self.project.read_file(path)).values()
        saved_properties = document.fields["m_SavedProperties"]
        textures, float_properties, colors = (
            _read_properties(saved_properties[key]) for key in ("m_TexEnvs", "m_Floats", "m_Colors")
        )
        if document.fields["m_Shader"].get("guid") == _MIRROR_SHADER_GUID:
            material["metallic"], material["smoothness"], material["mode"] = 1, 1, MIRROR_MODE
            return material
        keywords = str(document.fields.get("m_ShaderKeywords")).split()
        material["color"] = read_vector(colors["_Color"], "rgba") if "_Color" in colors else 1
        material["mode"] = float(float_properties.get("_Mode", 0))
        material["metallic"] = float_properties.get("_Metallic", 0)
        material["smoothness"] = float_properties.get("_Glossiness", 0.5)
        guids = {name: texture["m_Texture"].get("guid") for name, texture in textures.items()}

        def get_mean(name: str, keyword: str) -> tuple[float, ...] | None:
            is_enabled = keyword in keywords and guids.get(name)
            return self.project.get_texture_mean(guids[name]) if is_enabled else None

        if mean := get_mean("_MetallicGlossMap", "_METALLICGLOSSMAP"):
            material["metallic"] = mean[0]
            material["smoothness"] = mean[3] * float(float_properties.get("_GlossMapScale", 1))
        if mean := get_mean("_DetailAlbedoMap", "_DETAIL_MULX2"):
            material["color"][:3] *= 2 * np.array(mean[:3])
        if "_EMISSION" in keywords and "_EmissionColor" in colors:
            material["emission"] = read_vector(colors["_EmissionColor"], "rgb")
            material["is_emission_textured"] = guids.get("_EmissionMap") == (guids.get("_MainTex") or "")
            if not material["is_emission_textured"] and (mean := get_mean("_EmissionMap", "_EMISSION")):
                material["emission"] *= mean[:3]
        if texture := self.project.find_path(guids.get("_MainTex")):
            scale, offset = (read_vector(textures["_MainTex"][key], "xy") for key in ("m_Scale", "m_Offset"))
            material["texture_transform"] = scale + offset
            material["texture_offset"], material["texture_side"] = self._load_texture(texture)
        return material

    def _load_texture(self, path: str) -> tuple[int, int]:
        if path not in self._textures:
            image = Image.open(io.BytesIO(self.project.read_file(path)))
            side = min(2 ** round(np.log2(max(image.size))), _MAX_TEXTURE_SIDE)
            self._textures[path] = sum(map(len, self._texels)), side
            self._texels.append(build_mipmaps(image, side))
        return self._textures[path]


def _read_properties(entries: list[Fields] | None) -> Fields:
    """Merge `entries` into one mapping. Before Unity 2017, each is a pair of `first` and `second`."""
    properties: Fields = {}
    for entry in entries or ():
        properties |= {entry["first"]["name"]: entry["second"]} if "first" in entry else entry
    return properties


def _create_built_in_mesh(file_id: int) -> list[Mesh]:
    x, y, z = np.eye(3)[:, None]
    if file_id == _CUBE_ID:
        return [create_cube_mesh(0.5)]
    if file_id == _PLANE_ID:
        return [create_quad_mesh(0 * x, -5 * x, -5 * z)]
    if file_id == _QUAD_ID:
        return [create_quad_mesh(0 * x, x / 2, y / 2)]
    return [_create_sphere_mesh()] if file_id == _SPHERE_ID else []


def _create_sphere_mesh(vertex_count: int = 200) -> Mesh:
    heights, angles = np.linspace(-1, 1, vertex_count), np.pi * (3 - 5**0.5) * np.arange(vertex_count)
    radii = np.sqrt(1 - heights**2)
    normals = np.column_stack([radii * np.cos(angles), heights, radii * np.sin(angles)]).astype(np.float32)
    triangles = ConvexHull(normals).simplices
    triangles = np.where(np.linalg.det(normals[triangles])[:, None] > 0, triangles, triangles[:, ::-1])
    return Mesh(normals * np.float32(0.5), np.pad(normals, ((0, 0), (0, 2))), triangles)


def _decode_model_file(content: bytes, suffix: str, importer: Fields) -> dict[int, list[Mesh]]:
    """Return the sub-meshes of an FBX or OBJ file by `fileID`. `importer` is from its `.meta` file."""
    settings = importer["meshes"]
    flags = _ASSIMP_FLAGS | assimp_py.Process_GlobalScale * settings.get("useFileScale", 0)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"model{suffix}")
        # The binding rejects OBJ line elements, and Unity names its ungrouped faces `default`.
        path.write_bytes(_OBJ_LINES_AND_NAMES.sub(b"", content) if suffix == ".obj" else content)
        scene = assimp_py.import_file(str(path), flags)
    to_unity = np.diag([-1, 1, 1, 0]) * float(settings["globalScale"])
    meshes_by_name: dict[str, list[list[Mesh]]] = defaultdict(list)
    for node, helpers in _iterate_nodes(scene.root_node, {}):
        matrix = np.linalg.inv(helpers.get("RotationPivot", np.eye(4)))
        for helper_name in _GEOMETRIC_HELPERS:
            matrix = matrix @ helpers.get(helper_name, np.eye(4))
        sources = [scene.meshes[index] for index in node.mesh_indices]
        if sources := [source for source in sources if source.num_indices == 3 * source.num_faces]:
            name = node.name.replace("defaultobject", "default")
            meshes_by_name[name].append([_convert_mesh(source, to_unity @ matrix) for source in sources])
    # Several meshes can have one name. Their ids then follow their order in the file.
    names = sorted(_list_mesh_names(importer).items())
    return {file_id: meshes_by_name[name].pop(0) for file_id, name in names if meshes_by_name[name]}


def _list_mesh_names(importer: Fields) -> dict[int, str]:
    names = {int(file_id): str(name) for file_id, name in importer["fileIDToRecycleName"].items()}
    return {file_id: name for file_id, name in names.items() if file_id // 100_000 == _MESH_CLASS_ID}


def _iterate_nodes(node: Any, helpers: dict[str, FloatArray]) -> Iterator[tuple[Any, dict[str, FloatArray]]]:
    _, is_helper, helper_name = node.name.partition(_HELPER_MARKER)
    if is_helper:
        helpers = helpers | {helper_name: np.array(node.transformation)}
    else:
        yield node, helpers
    for child in node.children:
        yield from _iterate_nodes(child, helpers if is_helper else {})


def _convert_mesh(source: Any, matrix: FloatArray) -> Mesh:
    attributes = np.zeros((source.num_vertices, 5), np.float32)
    normals = np.reshape(source.normals, (-1, 3)) @ np.linalg.inv(matrix[:3, :3])
    attributes[:, :3] = np.nan_to_num(normals / (np.linalg.norm(normals, axis=1, keepdims=True) + 1e-20))
    if source.texcoords:
        attributes[:, 3:] = np.reshape(source.texcoords[0], (source.num_vertices, -1))[:, :2]
    triangles = np.reshape(source.indices, (-1, 3)).astype(np.int32)
    return Mesh(
        transform_points(matrix, np.reshape(source.vertices, (-1, 3))).astype(np.float32),
        attributes,
        triangles[:, ::-1] if np.linalg.det(matrix[:3, :3]) < 0 else triangles,
    )
