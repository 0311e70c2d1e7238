#!/usr/bin/env bash
# Run the tests. Arguments go to pytest.
source "$(dirname "$(readlink -f "$0")")/_environment.sh"
cd "$root"
exec "$venv/bin/python" -m pytest "$@"
