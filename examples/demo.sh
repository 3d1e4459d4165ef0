#!/usr/bin/env bash
# Merges zero2-run, a tiny Llama that DeepSpeed trained on 3 ranks. Writes only to build/demo.
set -eu
cd "$(dirname "$0")/.."
rm -rf build/demo

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

show shardmend inspect examples/zero2-run
show shardmend merge examples/zero2-run build/demo/model --dtype bf16
show shardmend check build/demo/model
