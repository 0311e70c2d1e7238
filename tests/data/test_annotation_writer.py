import json

from hypothesis import given
from hypothesis import strategies as st

from alfred_ext.data.annotation_writer import find_value_range, splice_value

JSON_VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | st.sampled_from(["subtasks", '"subtasks": 1', "}", ",", "é"]),
    lambda child_strategy: (
        st.lists(child_strategy, max_size=3)
        | st.dictionaries(st.sampled_from(["subtasks", "a"]), child_strategy)
    ),
    max_leaves=6,
)


@given(
    st.dictionaries(st.sampled_from(["a", "z", 'x"subtasks']), JSON_VALUES, min_size=1),
    JSON_VALUES,
    st.sampled_from([None, 0, 4, "\t"]),
)
def test_splice_value_adds_and_removes_exactly_one_key(content, value, indent):
    original_document = json.dumps(content, indent=indent).encode()
    spliced_document = splice_value(
        original_document, find_value_range(original_document), json.dumps(value).encode()
    )
    assert json.loads(spliced_document) == {**content, "subtasks": value}
    assert splice_value(spliced_document, find_value_range(spliced_document), b"") == original_document
    sorted_document = json.dumps(json.loads(spliced_document), indent=indent, sort_keys=True).encode()
    assert json.loads(splice_value(sorted_document, find_value_range(sorted_document), b"")) == content
    for document in (original_document, spliced_document, sorted_document):
        for expected in (value, *content.values()):
            assert find_value_range(document, json.dumps(expected).encode()) == find_value_range(document)
