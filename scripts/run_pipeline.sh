#!/usr/bin/env bash
# The whole chain on the built-in sample, or on --data DIR.
source "$(dirname "$(readlink -f "$0")")/_environment.sh"
exec "$venv/bin/alfred-ext" pipeline "$@"
