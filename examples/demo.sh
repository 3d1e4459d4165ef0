#!/usr/bin/env bash
# Damages and rescues a copy of zero2-run, a tiny Llama that DeepSpeed trained on 3 ranks. Writes only to build/demo.
set -eu
cd "$(dirname "$0")/.."
rm -rf build/demo
mkdir -p build/demo
cp -R examples/zero2-run build/demo/run
cp -R examples/zero2-run/checkpoint-8 build/demo/intact
cd build/demo
rank_1=global_step8/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt

say() { printf '\n# %s\n' "$*"; }
show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

say "A healthy run becomes a model."
show shardmend check run
show shardmend merge run model --dtype bf16

say "A node dies, and takes one rank's file with it."
show rm run/checkpoint-8/$rank_1
show shardmend check run || test $? -eq 1
show shardmend repair run rescued
show shardmend diff intact rescued

say "With a seal, the file itself comes back."
show shardmend seal intact --parity 1
show rm intact/$rank_1
show shardmend repair intact restored --as original
show shardmend check restored
