from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.worlds.sensors import get_semantic_images, select_class, select_object

COLORS = [(0, 0, 0), (255, 0, 1), (1, 0, 255), (0, 255, 1), (255, 255, 255), (9, 9, 9)]
OBJECT_ID_BY_COLOR = {
    COLORS[1]: "Mug",
    COLORS[2]: "Sofa",
    COLORS[3]: "Lamp",
    COLORS[4]: "Wall",
    COLORS[5]: "Unlisted",
}
OBJECTS = [
    {"objectId": "Mug", "pickupable": True},
    {"objectId": "Sofa", "receptacle": True},
    {"objectId": "Lamp", "toggleable": True},
    {"objectId": "Wall", "pickupable": False},
]


@given(
    arrays(int, (4, 5), elements=st.integers(0, 5), fill=st.nothing()),
    arrays(bool, (4, 5), fill=st.nothing()),
    st.booleans(),
)
def test_selection_matches_a_per_pixel_reference(labels, mask, is_holding):
    event = SimpleNamespace(
        instance_segmentation_frame=np.array(COLORS, np.uint8)[labels[::-1]][::-1],
        color_to_object_id=OBJECT_ID_BY_COLOR,
        metadata={"objects": OBJECTS, "inventoryObjects": OBJECTS[:is_holding]},
    )

    def compute_rank(label):
        overlap = int((mask & (labels == label)).sum())
        return (
            Fraction(overlap, int((mask | (labels == label)).sum())),
            overlap,
            -list(labels[mask]).index(label),
        )

    selectable_labels = {1, 2, 3}.intersection(labels[mask].tolist()) - ({1} if is_holding else set())
    assert select_object(event, mask) == (
        OBJECT_ID_BY_COLOR[COLORS[max(selectable_labels, key=compute_rank)]] if selectable_labels else None
    )


def create_event(held_ids=()):
    ids = {(1, 0, 0): "Mug|1|1|1", (0, 1, 0): "Mug|2|2|2", (0, 0, 1): "Sink|0|0|0|SinkBasin"}
    image = np.zeros((300, 300, 3), np.uint8)
    image[:100, :100], image[:100, 100:], image[200:] = ids
    metadata = {
        "inventoryObjects": [{"objectId": object_id} for object_id in held_ids],
        "objects": [{"objectId": object_id, "receptacle": True} for object_id in ids.values()],
    }
    depth = np.arange(300, dtype=np.float32)[:, None].repeat(300, 1)
    return SimpleNamespace(
        instance_segmentation_frame=image, color_to_object_id=ids, metadata=metadata, depth_frame=depth
    )


def test_class_selects_its_largest_instance_that_is_not_held():
    assert select_class(create_event(), CLASS_IDS["Mug"]) == "Mug|2|2|2"
    assert select_class(create_event(held_ids=["Mug|2|2|2"]), CLASS_IDS["Mug"]) == "Mug|1|1|1"
    assert select_class(create_event(), CLASS_IDS["Sink"]) is None


def test_downsampled_images_use_pixel_centres_and_metres():
    classes, depth = get_semantic_images(create_event(), 3)
    assert classes.tolist() == [[CLASS_IDS["Mug"]] * 3, [0] * 3, [CLASS_IDS["SinkBasin"]] * 3]
    assert depth[:, 0] == pytest.approx([0.05, 0.15, 0.25])
    assert (classes.dtype, depth.dtype) == (np.uint8, np.float32)


def test_static_geometry_named_like_a_class_has_class_zero():
    object_ids = {(1, 0, 0): "Mug", (2, 0, 0): "Mug|+01.00|+00.90|-02.00", (3, 0, 0): "Shelf"}
    image = np.zeros((300, 300, 3), np.uint8)
    image[:100], image[100:200], image[200:] = object_ids
    event = SimpleNamespace(
        instance_segmentation_frame=image, color_to_object_id=object_ids, depth_frame=np.ones((300, 300))
    )
    assert get_semantic_images(event, 3)[0][:, 0].tolist() == [0, CLASS_IDS["Mug"], 0]
