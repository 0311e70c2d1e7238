from collections import Counter
from itertools import accumulate, pairwise

from hypothesis import given
from hypothesis import strategies as st

from a2lctc import Subtask
from a2lctc.action_runs import find_run_boundaries
from a2lctc.baselines import split_by_byte_pairs, split_by_category, split_uniformly
from alfred_ext.segmenting.metrics import compute_overlap_f1, compute_step_spans


@given(st.integers(0, 40), st.integers(1, 12))
def test_uniform_sizes_differ_by_at_most_one(tokens, phrases):
    sizes = [end - start for start, end in pairwise(split_uniformly(tokens, phrases))]
    assert (len(sizes), sum(sizes)) == (phrases, tokens)
    assert max(sizes) - min(sizes) <= 1


def test_category_baseline_assigns_one_run_per_step():
    assert split_by_category("nnnnin", [0, 0, 1, 2]) == [0, 2, 4, 5, 6]
    assert split_by_category("nninni", [0, 1]) == [0, 2, 6]
    assert split_by_category("nn", [0, 1, 2]) == [0, 2, 2, 2]


def merge_pairs_naively(sequences, phrase_counts):
    ids = {}
    rows = [[(ids.setdefault(token, len(ids)), 1) for token in row] for row in sequences]
    next_id = len(ids)
    while counts := Counter(
        (a[0], b[0])
        for row, phrase_count in zip(rows, phrase_counts, strict=True)
        if len(row) > phrase_count
        for a, b in pairwise(row)
    ):
        pair = min(counts, key=lambda candidate: (-counts[candidate], candidate))
        for row, phrase_count in zip(rows, phrase_counts, strict=True):
            index = 0
            while index < len(row) - 1 and len(row) > phrase_count:
                if (row[index][0], row[index + 1][0]) == pair:
                    row[index : index + 2] = [(next_id, row[index][1] + row[index + 1][1])]
                index += 1
        next_id += 1
    return [[0, *accumulate(size for _, size in row)] for row in rows]


@given(
    st.lists(st.tuples(st.text("abc", min_size=3, max_size=12), st.integers(1, 3)), min_size=1, max_size=6)
)
def test_byte_pairs_match_the_reference_implementation(corpus):
    sequences, phrase_counts = zip(*corpus, strict=True)
    assert split_by_byte_pairs(sequences, phrase_counts) == merge_pairs_naively(sequences, phrase_counts)


def test_runs_merge_except_on_objects():
    assert find_run_boundaries("aaabbcc", ["", "", "", "", "", "x", "x"]) == [0, 3, 5, 6, 7]


def test_scores_merge_phrases_into_steps_and_count_runs_once():
    alignment = [Subtask("", step, (0, 0), *span) for step, span in ((0, (0, 1)), (0, (1, 5)), (2, (5, 7)))]
    assert compute_step_spans(alignment, 3) == [(0, 5), (0, 0), (5, 7)]
    assert compute_overlap_f1((0, 5), (0, 6), [0, 1, 5, 6, 7]) == 2 * 2 / (2 + 3)
    assert compute_overlap_f1((0, 0), (5, 6), [0, 1, 5, 6, 7]) == 0
