#!/usr/bin/env bash
# Train the agent.
source "$(dirname "$(readlink -f "$0")")/_environment.sh"
exec "$venv/bin/alfred-ext" train "$@"
