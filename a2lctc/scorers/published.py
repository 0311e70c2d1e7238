"""a2lctc as published by Ri, Hou, Marinescu and Kishimoto (2022): each action selects a phrase."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from a2lctc.batches import Batch, EncodedCorpus
from a2lctc.errors import AlignmentError
from a2lctc.lattice import Scores, forward_backward
from a2lctc.scorer import Scorer
from a2lctc.settings import PublishedSettings, Settings
from a2lctc.vocabulary import Vocabulary

_BATCH_SIZE = 128
_LEARNING_RATE = 1e-3
_FIRST_LENGTH, _LAST_LENGTH, _CURRICULUM_EPOCHS = 20, 60, 30
# The paper assigns at least one action to every phrase. This score enforces that wherever possible.
_EMPTY_PHRASE_SCORE = -1e4
_CLOSED_GATE_BIAS = -5.0


EMBEDDING_SIZE = 50
_GLOVE_MODEL = "glove-wiki-gigaword-50"


class _SummedBiLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.onward, self.reverse = (
            nn.LSTM(EMBEDDING_SIZE, EMBEDDING_SIZE, batch_first=True) for _ in range(2)
        )

    @torch.no_grad()
    def initialize_memoryless(self) -> None:
        """Initialise the weights so that each output depends only on its own input.

        An LSTM that has context from the first update converges to alignments shifted by one action, which
        the objective scores equally.
        """
        for name, parameter in self.named_parameters():
            if "weight_hh" in name:
                parameter.zero_()
            elif "bias_ih" in name:
                parameter.chunk(4)[1].fill_(_CLOSED_GATE_BIAS)

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """Encode `inputs`, [batch, length, size]. Reversing rows is several times faster than packing."""
        reversed_indices = (lengths[:, None] - 1 - torch.arange(inputs.shape[1])).remainder(inputs.shape[1])
        reversed_indices = reversed_indices.unsqueeze(2).expand_as(inputs)
        return self.onward(inputs)[0] + self.reverse(inputs.gather(1, reversed_indices))[0].gather(
            1, reversed_indices
        )


class _Network(nn.Module):
    def __init__(self, vocabulary: Vocabulary, settings: PublishedSettings) -> None:
        super().__init__()
        self.settings = settings
        self.words = nn.Embedding(max(len(vocabulary.features), 1), EMBEDDING_SIZE)
        self.words.requires_grad_(not self.settings.freeze_words)
        self.actions = nn.Embedding(len(vocabulary.actions), EMBEDDING_SIZE)
        self.action_encoder = _SummedBiLSTM()
        if self.settings.memoryless_start:
            self.action_encoder.initialize_memoryless()
        self.phrase_encoder = (
            _SummedBiLSTM() if self.settings.encoder == "lstm" else nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE)
        )

    def forward(self, batch: Batch) -> Tensor:
        """Return the log-probability that each action selects each phrase, [batch, phrases, actions]."""
        phrases = F.embedding(torch.from_numpy(batch.phrases), self._encode_phrases(batch))
        actions = torch.from_numpy(batch.actions)
        encoded = self.action_encoder(self.actions(actions), torch.from_numpy(batch.num_actions))
        padding = torch.from_numpy(np.arange(phrases.shape[1]) >= batch.num_phrases[:, None])
        return (phrases @ encoded.mT).masked_fill(padding.unsqueeze(2), -torch.inf).log_softmax(1)

    def _encode_phrases(self, batch: Batch) -> Tensor:
        ids, lengths = torch.from_numpy(batch.features), torch.from_numpy(batch.num_features)
        if self.settings.encoder != "lstm":
            bags = F.embedding_bag(
                ids, self.words.weight, lengths.cumsum(0) - lengths, mode=self.settings.encoder
            )
            return torch.tanh(self.phrase_encoder(bags))
        # Most phrases are short, so grouping by length avoids most of the padding.
        order, rows, means = lengths.argsort(stable=True), ids.split(lengths.tolist()), []
        for group in order.chunk(4):
            padded = F.pad(pad_sequence([rows[index] for index in group.tolist()], batch_first=True), (0, 1))
            is_valid = (torch.arange(padded.shape[1]) < lengths[group, None]).unsqueeze(2)
            outputs = self.phrase_encoder(self.words(padded), lengths[group])
            means.append((outputs * is_valid).sum(1) / is_valid.sum(1).clamp(min=1))
        return F.embedding(order.argsort(), torch.cat(means))


class PublishedScorer(Scorer):
    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__(vocabulary, settings)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.network = _Network(vocabulary, settings.published)

    @torch.no_grad()
    def scores(self, batch: Batch) -> Scores:
        return self._build_scores(self.network(batch), batch)

    def arrays(self) -> Mapping[str, NDArray[Any]]:
        return {name: tensor.numpy() for name, tensor in self.network.state_dict().items()}

    @contextmanager
    def one_thread(self) -> Iterator[None]:
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(thread_count)

    @torch.enable_grad()
    def backpropagate(self, batch: Batch) -> float:
        """Accumulate the negative log-likelihood's gradient and return the log-likelihood per action."""
        log_probs = self.network(batch)
        scores = self._build_scores(log_probs, batch)
        totals, posteriors = forward_backward(scores, batch.num_phrases, batch.num_actions)
        log_probs.backward(torch.from_numpy(posteriors.enter + posteriors.stay) / -_BATCH_SIZE)
        return float(totals.sum() / batch.num_actions.sum())

    def _build_scores(self, log_probs: Tensor, batch: Batch) -> Scores:
        selection_scores = log_probs.detach().contiguous().numpy()
        stay = (
            selection_scores
            - np.float32(self.category_penalty or 0) * self.find_category_changes(batch.actions)[:, None]
        )
        return Scores(
            selection_scores,
            stay,
            np.zeros_like(selection_scores),
            np.full(selection_scores.shape[:2], _EMPTY_PHRASE_SCORE, np.float32),
        )


def fit_published(
    scorer: PublishedScorer,
    corpus: EncodedCorpus,
    vocabulary: Vocabulary,
    seed: int,
    validate: Callable[[], float] | None,
) -> list[float]:
    """Train `scorer` and return each step's log-likelihood. `validate` selects the final weights."""
    network, rng = scorer.network, np.random.default_rng(seed)
    settings = network.settings
    _initialize_embeddings(network, corpus, vocabulary, seed)
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, fused=True)
    history, best_score, stale_check_count, best_weights = [], -np.inf, 0, network.state_dict()
    for batch, ends_epoch in _iterate_curriculum(corpus, settings, rng):
        history.append(scorer.backpropagate(batch))
        optimizer.step()
        optimizer.zero_grad()
        is_check_due = len(history) % settings.check_every == 0 if settings.check_every else ends_epoch
        if validate is None or not is_check_due:
            continue
        if (score := validate()) > best_score:
            best_score, stale_check_count, best_weights = score, 0, copy.deepcopy(network.state_dict())
        elif (stale_check_count := stale_check_count + 1) >= settings.patience:
            break
    network.load_state_dict(best_weights)
    return history


def _iterate_curriculum(
    corpus: EncodedCorpus, settings: PublishedSettings, rng: np.random.Generator
) -> Iterator[tuple[Batch, bool]]:
    """Yield each batch, and whether it is the last of its epoch."""
    alignable = np.flatnonzero(corpus.num_actions >= corpus.num_phrases)
    lengths = corpus.num_actions[alignable]
    for epoch in range(settings.max_epochs if len(alignable) else 0):
        max_length = np.interp(epoch, (0, _CURRICULUM_EPOCHS), (_FIRST_LENGTH, _LAST_LENGTH))
        # A corpus of long episodes starts with its shortest tenth.
        is_included = lengths <= (
            max(max_length, np.quantile(lengths, 0.1)) if settings.curriculum else np.inf
        )
        batches = list(corpus.iterate_batches(_BATCH_SIZE, alignable[is_included], rng))
        for batch in batches:
            yield batch, batch is batches[-1]


@torch.no_grad()
def _initialize_embeddings(
    network: _Network, corpus: EncodedCorpus, vocabulary: Vocabulary, seed: int
) -> None:
    settings, words, actions = network.settings, {}, {}
    if settings.pretrained_words and settings.glove:
        words = load_glove_vectors(settings.glove, vocabulary.features)
    elif settings.pretrained_words:
        words = train_skip_gram_vectors(corpus.features.to_lists(), seed, window=5, passes=3)
    if settings.action_skip_gram:
        actions = train_skip_gram_vectors(corpus.actions.to_lists(), seed, window=1, passes=15)
    for table, vectors in ((network.words, words), (network.actions, actions)):
        for index, vector in vectors.items():
            table.weight[index] = torch.tensor(vector)


def load_glove_vectors(source: str, words: Sequence[str]) -> dict[int, NDArray[np.float32]]:
    """Return vectors by index in `words`, from the GloVe file `source` or, for "download", from gensim."""
    from gensim import downloader
    from gensim.models import KeyedVectors

    try:
        if source == "download":
            vectors = downloader.load(_GLOVE_MODEL)
        else:
            # Resolve the path, because gensim opens anything that looks like a URL.
            path = Path(source).resolve(strict=True)
            if not path.is_file():
                raise OSError("not a regular file")
            vectors = KeyedVectors.load_word2vec_format(str(path), no_header=True)
    except (OSError, ValueError, EOFError, TypeError) as error:
        raise AlignmentError(f"{source}: cannot read GloVe vectors: {error}") from error
    if vectors.vector_size != EMBEDDING_SIZE:
        raise AlignmentError(f"{source}: vectors of size {vectors.vector_size}; expected {EMBEDDING_SIZE}")
    return {index: vectors[word] for index, word in enumerate(words) if word in vectors}


def train_skip_gram_vectors(
    sequences: list[list[int]], seed: int, window: int, passes: int
) -> dict[int, NDArray[np.float32]]:
    """Train a skip-gram vector for each id, scaled to the unit variance of the random initialisation."""
    from gensim.models import Word2Vec

    if not any(sequences):
        return {}
    model = Word2Vec(
        sequences,
        vector_size=EMBEDDING_SIZE,
        window=window,
        epochs=passes,
        negative=5,
        sg=1,
        min_count=1,
        workers=1,
        seed=seed,
    )
    return dict(zip(model.wv.index_to_key, model.wv.vectors / model.wv.vectors.std(), strict=True))
