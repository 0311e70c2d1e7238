# Sourced by the other scripts. Makes .venv on first use and again when the requirements change.
# The working folder is left alone, so relative paths mean what the caller meant.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
wanted=$(echo "$root" | cat - "$root/requirements.txt" "$root/pyproject.toml" | cksum)

if [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: alfred-ext needs Python 3.11 or later; set PYTHON to its path" >&2
        exit 1
    fi
    echo "Installing into $venv (the first time takes a few minutes)" >&2
    [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
    (cd "$root" && "$venv/bin/python" -m pip install --quiet -r requirements.txt >&2)
    echo "$wanted" >"$venv/installed"
fi
