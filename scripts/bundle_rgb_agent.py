"""Write an RGB agent that combines a semantic agent's weights with a perception network.

Usage: bundle_rgb_agent.py RUN PERCEPTION OUT

The bundled `alfred-rgb` is the result for the RUN `alfred`.
"""

import shutil
import sys
from pathlib import Path

from msgspec.structs import replace

from alfred_ext.agents.trained_runs import find_run
from alfred_ext.perception.settings import MODEL_FILE
from seq2seq.checkpoint import BEST_CHECKPOINT_FILE, load_checkpoint, save_checkpoint


def main(run: str, perception: str, output_directory: str) -> None:
    header, model, _ = load_checkpoint(find_run(Path(run)) / BEST_CHECKPOINT_FILE)
    header = replace(header, model=replace(header.model, vision="rgb"))
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    save_checkpoint(Path(output_directory, BEST_CHECKPOINT_FILE), header, model)
    shutil.copy(find_run(Path(perception)) / MODEL_FILE, output_directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
