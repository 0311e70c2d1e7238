#!/usr/bin/env bash
# Find sub-tasks and write them into the trajectories.
source "$(dirname "$(readlink -f "$0")")/_environment.sh"
exec "$venv/bin/alfred-ext" segment "$@"
