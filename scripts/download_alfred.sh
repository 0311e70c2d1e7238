#!/usr/bin/env bash
# Fetch ALFRED, its split file and its floor layouts.
source "$(dirname "$(readlink -f "$0")")/_environment.sh"
exec "$venv/bin/alfred-ext" download "$@"
