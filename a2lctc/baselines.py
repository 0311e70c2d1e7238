"""Text-free baselines. Each returns token boundaries: phrase `i` covers `[i]:[i + 1]`."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, groupby, pairwise

Pair = tuple[int, int]


def split_uniformly(num_tokens: int, num_phrases: int) -> list[int]:
    """Assign token `t` to phrase `t * num_phrases // num_tokens`."""
    return [-(-index * num_tokens // num_phrases) for index in range(num_phrases + 1)]


def split_by_category(categories: Sequence[str], steps: Sequence[int]) -> list[int]:
    """Assign the n-th run of one category to the n-th step, split uniformly over its phrases.

    The last step takes the remainder. `categories` has one entry per token, and `steps` one per phrase.
    """
    run_ends = list(accumulate(len(list(run)) for _, run in groupby(categories)))
    boundaries = [0]
    for step, phrases in groupby(steps):
        start = boundaries[-1]
        end = run_ends[step] if step < min(len(run_ends), steps[-1]) else len(categories)
        boundaries += [start + boundary for boundary in split_uniformly(end - start, len(list(phrases)))[1:]]
    return boundaries


def split_by_byte_pairs(
    sequences: Sequence[Sequence[Hashable]], num_phrases: Sequence[int]
) -> list[list[int]]:
    """Merge the corpus's most frequent pair until each sequence has as many chunks as phrases.

    A sequence that has reached its phrase count is excluded from the pair counts.
    """
    ids: dict[Hashable, int] = {}
    chunks = [[ids.setdefault(token, len(ids)) for token in sequence] for sequence in sequences]
    sizes = [1] * len(ids)
    counts: Counter[Pair] = Counter()
    sequence_indices: defaultdict[Pair, set[int]] = defaultdict(set)

    def update_counts(index: int, sign: int, changed: set[Pair]) -> None:
        if len(chunks[index]) > num_phrases[index]:
            for pair in pairwise(chunks[index]):
                counts[pair] += sign
                sequence_indices[pair].add(index)
                changed.add(pair)

    for index in range(len(chunks)):
        update_counts(index, 1, set())
    queue = sorted((-count, pair) for pair, count in counts.items())
    while queue:
        negated_count, pair = heapq.heappop(queue)
        if -negated_count != counts[pair]:
            continue
        sizes.append(sizes[pair[0]] + sizes[pair[1]])
        changed: set[Pair] = set()
        for index in list(sequence_indices[pair]):
            merged = _merge_pair(chunks[index], pair, len(sizes) - 1, len(chunks[index]) - num_phrases[index])
            if len(merged) < len(chunks[index]):
                update_counts(index, -1, changed)
                chunks[index] = merged
                update_counts(index, 1, changed)
        for changed_pair in changed:
            if counts[changed_pair]:
                heapq.heappush(queue, (-counts[changed_pair], changed_pair))
    return [
        [0, *accumulate(sizes[chunk] for chunk in row)]
        if len(row) == phrase_count
        else split_uniformly(len(row), phrase_count)
        for row, phrase_count in zip(chunks, num_phrases, strict=True)
    ]


def _merge_pair(chunks: list[int], pair: Pair, new_chunk: int, max_merges: int) -> list[int]:
    merged: list[int] = []
    for chunk in chunks:
        if max_merges > 0 and chunk == pair[1] and merged and merged[-1] == pair[0]:
            merged[-1] = new_chunk
            max_merges -= 1
        else:
            merged.append(chunk)
    return merged
