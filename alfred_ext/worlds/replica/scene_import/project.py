"""The Unity project: the manifest of the required files, and a checkout that verifies them on read."""

import hashlib
import lzma
import re
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import wrap_read_errors
from alfred_ext.worlds.replica.scene_import.scene_graph import SceneGraph
from alfred_ext.worlds.replica.scene_import.serialization import Components, expand_instances, parse_documents

MANIFEST_PATH = Path(__file__).with_name("manifest.json.xz")
_SCENE_PATH_PATTERN = re.compile(r"unity/Assets/Scenes/FloorPlan(\d+)_physics\.unity")
_REPAIR_HINT = "`alfred-ext download --scenes` fetches missing and corrupt files"


class ManifestEntry(Struct, array_like=True, frozen=True):
    path: str
    """Relative to the repository's root."""
    guid: str
    """The id by which other files refer to it. Empty for a file that is referenced by path."""
    blob_ids: tuple[str, ...]
    """Git's checksum at the pinned commit, then those of later revisions that are known to import."""


class Manifest(Struct):
    files: list[ManifestEntry]
    texture_means: dict[str, tuple[float, float, float, float]]
    """The mean RGBA of the metallic, emission and detail maps by guid, which replaces those files."""


@cache
def load_manifest() -> Manifest:
    return msgspec.json.decode(lzma.decompress(MANIFEST_PATH.read_bytes()), type=Manifest)


def compute_blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()


class UnityProject:
    def __init__(self, root: Path, manifest: Manifest) -> None:
        self.root, self.entries = root, {entry.path: entry for entry in manifest.files}
        self._paths = {entry.guid: entry.path for entry in manifest.files if entry.guid}
        self._texture_means = manifest.texture_means
        self._prefabs: dict[str, Components] = {}
        self.scene_paths = {
            int(match[1]): path for path in self.entries if (match := _SCENE_PATH_PATTERN.fullmatch(path))
        }

    def find_path(self, guid: str | None) -> str | None:
        """Return the path of `guid`, or None for a built-in asset or a broken reference."""
        return self._paths.get(guid or "")

    def get_texture_mean(self, guid: str) -> tuple[float, ...] | None:
        return self._texture_means.get(guid)

    def read_file(self, path: str) -> bytes:
        if not (self.root / path).is_file():
            raise UserError(f"{self.root / path}: the file is missing. {_REPAIR_HINT}")
        with wrap_read_errors(self.root / path, "a scene asset"):
            content = (self.root / path).read_bytes()
        if (blob_id := compute_blob_id(content)) not in (expected_ids := self.entries[path].blob_ids):
            raise UserError(
                f"{self.root / path}: the file is corrupt or from another revision: its git blob id is "
                f"{blob_id}, expected {expected_ids[0]}. {_REPAIR_HINT}"
            )
        return content

    def load_graph(self, path: str) -> SceneGraph:
        return SceneGraph(self._load_components(path))

    def _load_components(self, path: str) -> Components:
        return expand_instances(parse_documents(self.read_file(path)), self._load_prefab)

    def _load_prefab(self, guid: str) -> Components:
        """Return the prefab's components. An instance of a model file, as two decorations are, has none."""
        if guid not in self._prefabs:
            path = self.find_path(guid)
            self._prefabs[guid] = self._load_components(path) if path and path.endswith(".prefab") else {}
        return self._prefabs[guid]
