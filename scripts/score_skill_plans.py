"""Execute each demonstration's plan as skills in the replica, and print the success rate and the speed."""

import argparse
import time
from pathlib import Path

from alfred_ext.data.layout import VALIDATION_SPLITS
from alfred_ext.worlds.skill_env import SkillEnv


def score_split(env: SkillEnv, verbose: bool) -> str:
    """Run one episode per trajectory. The CPU time includes resets, but not reading the split."""
    episodes = {episode.trajectory.path: episode for episode in env.episodes}
    success_count, skill_count, start_time = 0, 0, time.process_time()
    for path, episode in episodes.items():
        _, info = env.reset(options={"episode": episode})
        failures = []
        for skill in env.iterate_expert_skills():
            observation, _, terminated, truncated, info = env.step(skill)
            skill_count += 1
            if not observation["skill_succeeded"]:
                failures.append(f"{skill}: {info['feedback']}")
            if terminated or truncated:
                break
        success_count += info["success"]
        if verbose and not info["success"]:
            print(path.parent, failures[:1])
    return (
        f"{success_count} of {len(episodes)} plans succeed ({success_count / len(episodes):.1%}), "
        f"{skill_count / (time.process_time() - start_time):.0f} skills per CPU second "
        f"({'; '.join(info['caveats'])})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="ALFRED's json_2.1.0 directory")
    parser.add_argument("--split", nargs="+", default=VALIDATION_SPLITS)
    parser.add_argument("--splits", type=Path, help="a split file")
    parser.add_argument("--room-geometry", choices=("box", "mesh"), default="box")
    parser.add_argument("--verbose", action="store_true", help="print each failed plan's first failed skill")
    options = parser.parse_args()
    env_options = {"splits": options.splits, "room_geometry": options.room_geometry, "frame_size": None}
    for split in options.split:
        with SkillEnv(options.data, split=split, **env_options) as env:
            print(f"{split}: {score_split(env, options.verbose)}")


if __name__ == "__main__":
    main()
