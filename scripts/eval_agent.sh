#!/usr/bin/env bash
# Score a trained agent by subgoal sequence accuracy.
source "$(dirname "$(readlink -f "$0")")/_environment.sh"
exec "$venv/bin/alfred-ext" evaluate "$@"
