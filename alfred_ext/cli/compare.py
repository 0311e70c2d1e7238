"""`alfred-ext compare`"""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, field

from alfred_ext.cli.agent_options import AgentOptions
from alfred_ext.experiments.conditions import PAPER_CONDITIONS
from alfred_ext.worlds.settings import WorldSettings


class Command(AgentOptions, kw_only=True):
    """Train an agent for each condition and seed, and print mean, deviation and Welch's test.

    A condition sets --pm, --segments, --pose and --pointer; all other settings are shared.
    No trajectory is modified. Running it again with the same --out resumes.
    """

    conditions: Annotated[tuple[str, ...], Meta(min_length=1)] = tuple(PAPER_CONDITIONS)
    """The first is the baseline. Also: pose, pose-pointer, guided-unaligned,
    guided-uniform and guided; and any stored set, as SET, stored:SET or CONDITION:SET."""
    seeds: Annotated[int, Meta(ge=1, le=1000)] = 5
    """Number of runs per condition, with consecutive seeds from --seed. Each fits its own aligner."""
    demonstration_share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """Train on this fraction of the demonstrations, with equally many of each task type while they last."""
    limit: Annotated[int, Meta(ge=1)] | None = None
    """With --world, the maximum number of rollout episodes per split."""
    workers: Annotated[int, Meta(ge=1, le=256)] | None = None
    """With --world, the number of worker processes."""
    out: Path = Path("runs/compare")
    """Directory for the agents, their scores and metrics.json."""
    simulator: WorldSettings = field(default_factory=WorldSettings)


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message
    from alfred_ext.experiments.comparison import compare

    metrics = compare(
        options.resolve_data_directory(),
        splits=options.splits,
        config=options.config,
        settings=options.get_agent_settings(),
        conditions=options.conditions,
        seeds=options.seeds,
        demonstration_share=options.demonstration_share,
        simulator=options.simulator,
        limit=options.limit,
        workers=options.workers,
        out=options.out,
    )
    _show_scores(metrics, options.seeds)
    log_message(f"Every seed's scores: {options.out / 'metrics.json'}")


def _show_scores(metrics: dict[str, Any], seed_count: int) -> None:
    from alfred_ext.core.console import show_table
    from alfred_ext.experiments.comparison import SCORE_NAMES
    from alfred_ext.experiments.studies import format_statistics

    baseline, baseline_row = next(iter(metrics["rows"].items()))
    for score in filter(baseline_row["valid_seen"].get, SCORE_NAMES):
        rows = []
        for name, row in metrics["rows"].items():
            rows.append([name])
            for cell in (split[score] for split in row.values()):
                p_value = cell and cell.get("p")
                rows[-1] += [format_statistics(cell), None if p_value is None else f"{p_value:.3f}"]
        title = (
            f"{score.replace('_', ' ').capitalize()} over {seed_count} seeds; Welch's p against {baseline}"
        )
        header = ["condition", *(name for split in baseline_row for name in (split, "p"))]
        show_table(title, header, rows, metrics["caveats"])
