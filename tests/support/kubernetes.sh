#!/usr/bin/env bash
# Install etcd, kubectl and Kubernetes' control plane in $1/bin, for the tests of the manifests.
set -euo pipefail

mkdir -p "$(dirname "$1")"
if command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$(cd "$(dirname "$1")" && pwd)/$(basename "$1")" \
        --override-channels --channel conda-forge etcd kubernetes-{client,server}=1.34
else
    mkdir -p "$1"
    echo "There is no micromamba here, so the tests of the manifests need Kubernetes on the PATH."
fi
