#!/usr/bin/env bash
# Runs, from the kit that scripts/gpu_kit.py packs, the checks that need a GPU. With no stage named, it runs them all.
# Usage: gpu_check.sh LOG_FOLDER [STAGE...]
set -uo pipefail
logs=$(realpath -m "${1:?name a folder for the logs}")
shift
mkdir -p "$logs"
cd "$(dirname "$0")/.."
if [[ ! -d gpu-kit || gpu-kit.tar.xz -nt gpu-kit ]]; then
    rm -rf gpu-kit
    tar --extract --touch --file gpu-kit.tar.xz || exit
fi
export TELEGPU_BIN_DIR=$PWD/gpu-kit PYTHONPATH=$PWD/gpu-kit/python${PYTHONPATH:+:$PYTHONPATH}
export TELEGPU_TEST_BACKEND=cuda MINILM_CONFIG=$PWD/gpu-kit/minilm.json

# A GPU is often rented by the minute, so a stage that takes longer fails, and has to be split.
STAGE_SECONDS=480
SANITIZER_SHARDS=8

suite() { gpu-kit/suite --ignored --test-threads "${TEST_THREADS:-8}" --skip boundaries:: "$@"; }

pytest() { python3 -m pytest -q -p no:cacheprovider "$@"; }

with_server() {
    local address status=0
    coproc SERVER { exec gpu-kit/telegpud --backend cuda --listen 127.0.0.1:0; }
    read -r _ _ address <&"${SERVER[0]}"
    "$1" "$address" || status=1
    kill "$SERVER_PID"
    return $status
}

stage_demo() { nvidia-smi -L && gpu-kit/telegpud demo --backend cuda; }

stage_suite() {
    # The tests pass without cuDNN too, and would then prove nothing about it.
    gpu-kit/telegpud doctor | grep CUDNN_ && return 1
    suite cuda nvrtc
}

# It fills most of an 80 GB card, so it runs apart from the suite.
stage_boundaries() {
    [[ $1 == cublas ]] && local -x TELEGPU_NO_CUBLASLT=1
    gpu-kit/suite --ignored --test-threads 1 boundaries::
}

stage_doctor() {
    gpu-kit/telegpud doctor --full && nvidia-smi || return
    with_server remote_doctor
}
remote_doctor() { gpu-kit/telegpu doctor --server "$1" | grep -e ^link -e BREAK_EVEN -e '  test'; }

stage_cublas() {
    local -x TELEGPU_NO_CUBLASLT=1 TELEGPU_NO_CUDNN=1 TELEGPU_COMPILE_TARGET=sm_86
    # The suite proves nothing unless the server really takes these settings.
    [[ $(gpu-kit/telegpud doctor | grep -c -e 'GEMMs on cuBLAS$' -e CUDNN_OFF -e 'ms  PTX for sm_86$') == 3 ]] || return
    suite cuda::
}

stage_examples() { with_server examples; }
examples() { gpu-kit/kernel_and_gemm "$1" && gpu-kit/transformer_layer "$1" && gpu-kit/heat "$1"; }

stage_masked() { suite_on_mask; }

stage_no_pools() { suite_on_mask --no-pools; }

suite_on_mask() {
    local mask
    mask=$(mktemp -d)
    python3 scripts/mask_driver.py build gpu-kit/cuda-12.0.txt "$mask" "$@" || return
    local -x TELEGPU_LIBS=$mask
    # The mask proves nothing unless the server really loads it.
    LD_DEBUG=libs gpu-kit/telegpud demo --backend cuda 2>&1 | grep "calling init: $mask/libcuda.so" || return
    suite cuda::
}

# It leaves out the tests that kill a process, which the sanitizer counts as an error, and the slowest ones.
# It also leaves out callers' kernels, because the sanitizer hangs once it is in the confined compiler's process.
stage_sanitizer() {
    local shard=$1 report=$logs/sanitizer-$1.report polls tests
    mapfile -t tests < <(
        suite cuda:: --skip a_killed_ --skip large:: --skip kernels:: --skip doctor:: --skip million \
            --skip outlives_a_crash --skip outlives_its_worker --skip healing:: --skip bench:: --skip tuning:: --list |
            sed -n 's/: test$//p' | sed -n "$shard~${SANITIZER_SHARDS}p"
    )
    ((${#tests[@]})) || return
    # Servers that start together under the sanitizer wait for each other, and one may then pass its limit on starting.
    compute-sanitizer --target-processes all --leak-check full --print-limit 0 --show-backtrace no \
        gpu-kit/suite --ignored --test-threads 1 --exact "${tests[@]}" >"$report" || return
    # The worker polls with cuEventElapsedTime, whose "not ready" counts as an error. There may be no other.
    polls=$(grep -c 'CUDA_ERROR_NOT_READY.*cuEventElapsedTime' "$report")
    grep -v -e 'CUDA_ERROR_NOT_READY.*cuEventElapsedTime' -e '^=* *$' "$report"
    echo "$polls of the errors are polls"
    grep -q "ERROR SUMMARY: $polls error" "$report"
}

stage_minilm() { python3 scripts/minilm.py check gpu-kit; }

# Which nodes an export has depends on the release of PyTorch, so only the accuracy is checked here.
stage_decoders() { pytest tests/onnx/test_decoders.py -k "not only_the_angles"; }

# The standard's cases take a process each, so they are a stage of their own.
stage_standard() { pytest tests/onnx/test_standard.py; }

stage_networks() {
    local -x TELEGPU_TEST_SEEDED=1
    [[ $1 == no_cudnn ]] && local -x TELEGPU_NO_CUDNN=1
    pytest tests/onnx/test_layers.py tests/onnx/test_networks.py
}

stage_text() { pytest tests/text/test_architectures.py -k "not an_export"; }

stage_python() { pytest client/python; }

# The examples are left out, since one of them needs the hub.
stage_training() { pytest tests/training --ignore tests/training/test_examples.py; }

stage_service() { pytest -s tests/deploy/test_service.py; }

stage_bench() {
    case $1 in
    hop | planning) "gpu-kit/$1" ;;
    *) gpu-kit/targets "$1" ;;
    esac
}

# `timeout` can only run a program, so this script calls itself for each stage. A stage's argument follows a colon.
if [[ ${1:-} == --inside ]]; then
    "stage_${2%%:*}" "${2#*:}"
    exit
fi

stages=("$@")
if ((${#stages[@]} == 0)); then
    stages=(demo doctor suite boundaries:cublaslt boundaries:cublas cublas examples masked no_pools minilm decoders python service)
    stages+=(standard networks:cudnn networks:no_cudnn text training)
    stages+=($(seq --format 'sanitizer:%g' $SANITIZER_SHARDS))
    stages+=($(printf 'bench:%s\n' hop planning $(gpu-kit/targets --list)))
fi
status=0
for stage in "${stages[@]}"; do
    start=$SECONDS
    log=$logs/${stage/:/-}.log
    timeout $STAGE_SECONDS scripts/gpu_check.sh "$logs" --inside "$stage" >"$log" 2>&1
    case $? in
    0) verdict=passed ;;
    124) verdict="RAN OUT OF TIME" status=1 ;;
    *) verdict=FAILED status=1 ;;
    esac
    echo "== $stage $verdict in $((SECONDS - start)) s"
    grep -v -e ' INFO ' -e '\.\.\. ok$' -e '^$' "$log" | tail -n 70
done
exit $status
