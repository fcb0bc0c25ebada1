#!/usr/bin/env bash
# Make environments that have our dependencies, but neither this package nor torch, for the
# oldest and the newest Python that we support. The tests of mixed versions start from these.
set -euo pipefail

make_env() {
    local target=$1 version=$2 python
    shift 2
    for python in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$version".*/bin/python; do
        if "$python" -c "" 2>/dev/null; then
            "$python" -m venv --clear "$target/$version"
            "$target/$version/bin/pip" install --quiet . hatchling "$@"
            "$target/$version/bin/pip" uninstall --quiet --yes kcoral-jupyter
            return
        fi
    done
    echo "There is no Python $version here, so its tests will be skipped."
}

mkdir -p "$1"
make_env "$1" 3.10 "numpy==1.26.*" "ipykernel==6.29.*"
make_env "$1" 3.13
