"""Rebuild the list of files that `download --scenes` fetches: those that the importer reads.

Usage: build_scene_manifest.py CHECKOUT DATA [BLOB_LIST]

CHECKOUT is AI2-THOR's Unity project. BLOB_LIST is the output of `git ls-tree -r -z COMMIT` for the pinned
commit; where a file of CHECKOUT differs from it, both checksums are accepted.
"""

import lzma
import os
import re
import sys
import tempfile
from pathlib import Path

import msgspec
from PIL import Image, ImageStat

from alfred_ext.worlds.replica.scene_import.importer import import_project
from alfred_ext.worlds.replica.scene_import.project import (
    MANIFEST_PATH,
    Manifest,
    ManifestEntry,
    UnityProject,
    compute_blob_id,
)


class RecordingProject(UnityProject):
    """A checkout that records the paths that are read and the texture means that are used."""

    def __init__(self, root: Path, entries: list[ManifestEntry]) -> None:
        self.manifest = Manifest([], {})
        self.read_paths: set[str] = set()
        super().__init__(root, Manifest(entries, {}))

    def get_texture_mean(self, guid: str) -> tuple[float, ...] | None:
        means = self.manifest.texture_means
        if guid not in means and (path := self.find_path(guid)):
            channels = ImageStat.Stat(Image.open(self.root / path).convert("RGBA")).mean
            means[guid] = tuple(round(channel / 255, 3) for channel in channels)
        return means.get(guid)

    def read_file(self, path: str) -> bytes:
        self.read_paths.add(path)
        return super().read_file(path)


def list_entries(checkout: Path, pinned_blob_ids: dict[str, str]) -> list[ManifestEntry]:
    entries = []
    for file in sorted(path for path in (checkout / "unity/Assets").rglob("*") if path.is_file()):
        meta_path, path = file.with_name(f"{file.name}.meta"), str(file.relative_to(checkout))
        match = re.search(rb"guid: (\w+)", meta_path.read_bytes()) if meta_path.exists() else None
        blob_id = compute_blob_id(file.read_bytes())
        blob_ids = dict.fromkeys([pinned_blob_ids.get(path, blob_id), blob_id])
        entries.append(ManifestEntry(path, match[1].decode() if match else "", tuple(blob_ids)))
    return entries


def main(checkout: str, data: str, blob_list: str = os.devnull) -> None:
    rows = re.findall(r"blob (\w+)\t([^\0]+)", Path(blob_list).read_text())
    entries = list_entries(Path(checkout), {path: blob_id for blob_id, path in rows})
    project = RecordingProject(Path(checkout), entries)
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["ALFRED_EXT_CACHE"] = cache_directory
        import_project(project, Path(data), None)
    project.manifest.files = [entry for entry in entries if entry.path in project.read_paths]
    MANIFEST_PATH.write_bytes(lzma.compress(msgspec.json.encode(project.manifest)))


if __name__ == "__main__":
    main(*sys.argv[1:])
