#!/usr/bin/env bash
# Builds the package on a borrowed GPU host with no network, and tests and times it there.
#
#   tools/check_on_gpu.sh WHEELS REPORTS [STAGE...]
#
# The host has its own torch, Triton, cmake and g++, and WHEELS has the packages that it lacks. The stages are tests,
# slow-tests, selftest, Qwen3.5-35B and Flash-Next, and the default is all of them. Each builds the package first if need
# be, ends within 8 minutes, and writes REPORTS/STAGE.txt even if it fails. DEVICE=cpu tries all this without a card.
set -uo pipefail
wheels=$(realpath "${1:?name the folder of wheels}")
mkdir -p "${2:?name a folder for the reports}"
reports=$(realpath "$2")
shift 2
stages=("$@")
[ $# = 0 ] && stages=(tests slow-tests selftest Qwen3.5-35B Flash-Next)
cd "$(dirname "$0")/.." || exit

export PYTHON=${PYTHON:-python3} DEVICE=${DEVICE:-cuda} SITE=$PWD/build/gpu-site WHEELS=$wheels
export PYTHONPATH=$SITE PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

build() {
    local install=("$PYTHON" -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target "$SITE")
    "${install[@]}" "$WHEELS"/*.whl || return
    "${install[@]}" --no-build-isolation -Cbuild-dir=build/gpu-module . || return
    cp -r tests "$SITE"  # so that they import the built package, and not the checkout's
}

run_tests() {
    [ "$DEVICE" = cuda ] && export HETERO_MOE_TEST_GPU=1
    local workers=$(($(nproc) < 8 ? $(nproc) : 8))
    OMP_NUM_THREADS=1 "$PYTHON" -m pytest -c pyproject.toml --rootdir "$SITE" -n $workers --tb short -m "$1" \
        -k 'not asking_for_a_gpu' "$SITE/tests/devices/test_cuda.py"  # that one is for a host with none
}

rehearse() {
    local config="$SITE/$1" status=0
    mkdir -p "$config"
    "$PYTHON" -c 'import pathlib, sys, tests.released_sizes as s; s.save_config(pathlib.Path(sys.argv[1]), sys.argv[2])' \
        "$config" "$1" || return
    for hot in 0 auto; do
        echo "== --device-experts $hot"
        "$PYTHON" -m hetero_moe bench "$config/config.json" --device "$DEVICE" --device-experts $hot --profile \
            --output-tokens 16 --rounds 2 ${BENCH_FLAGS:-} || status=1
    done
    return $status
}

run_stage() {
    [ -d "$SITE/tests" ] && [ -z "$(find hetero_moe kernels tests -type f -newer "$SITE/tests" ! -name '*.pyc')" ] ||
        { rm -rf "$SITE/tests" && build; } || return
    case $1 in
        tests) run_tests 'not slow' ;;
        slow-tests) run_tests slow ;;
        selftest) "$PYTHON" -m hetero_moe selftest --device "$DEVICE" ;;
        *) rehearse "$1" ;;
    esac
}
export -f build run_tests rehearse run_stage

failed=0
for stage in "${stages[@]}"; do
    timeout --kill-after 10 460 bash -c 'run_stage "$0"' "$stage" 2>&1 | tee "$reports/$stage.txt"
    status=$?
    echo "$stage: exit status $status (124 means out of time)" | tee -a "$reports/$stage.txt"
    [ $status = 0 ] || failed=1
done
exit $failed
