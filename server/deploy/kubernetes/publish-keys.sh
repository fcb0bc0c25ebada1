#!/usr/bin/env bash
# Make the Secret kcoral-keys match the keys in KCORAL_HOME. Run it after each `token create` or
# `token revoke`. Arguments, such as --namespace, go to kubectl.
set -euo pipefail

keys=${KCORAL_HOME:?set it to the folder in which you create tokens}/server

# A server-side apply drops the keys of revoked tokens, and copies none into an annotation.
kubectl "$@" create secret generic kcoral-keys --from-file="$keys" --from-file="$keys/tokens" \
    --dry-run=client --output=json |
    kubectl "$@" apply --server-side --filename=-
