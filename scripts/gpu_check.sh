#!/usr/bin/env bash
# Runs, from gpu-kit/, every check that needs a GPU. Usage: gpu_check.sh LOG_FOLDER [STAGE...]
set -uo pipefail
logs=$(realpath "${1:?name a folder for the logs}")
shift
mkdir -p "$logs"
cd "$(dirname "$0")/.."
export TELEGPU_BIN_DIR=$PWD/gpu-kit PYTHONPATH=$PWD/gpu-kit/python${PYTHONPATH:+:$PYTHONPATH}
suite=(gpu-kit/suite --ignored --test-threads "${TEST_THREADS:-8}")

stage_demo() { nvidia-smi -L && gpu-kit/telegpud demo --backend cuda; }

stage_suite() { "${suite[@]}" cuda nvrtc; }

stage_doctor() {
    gpu-kit/telegpud doctor --full && nvidia-smi || return
    with_server remote_doctor
}
remote_doctor() { gpu-kit/telegpu doctor --server "$1" | grep -e ^link -e BREAK_EVEN -e '  test'; }

stage_cublas() {
    local -x TELEGPU_NO_CUBLASLT=1 TELEGPU_COMPILE_TARGET=sm_86
    # The suite proves nothing unless the server really takes both settings.
    [[ $(gpu-kit/telegpud doctor | grep -c -e 'GEMMs on cuBLAS$' -e 'ms  PTX for sm_86$') == 2 ]] || return
    "${suite[@]}" cuda::
}

stage_examples() { with_server examples; }
examples() { gpu-kit/kernel_and_gemm "$1" && gpu-kit/transformer_layer "$1" && gpu-kit/heat "$1"; }

with_server() {
    local address status=0
    coproc SERVER { exec gpu-kit/telegpud --backend cuda --listen 127.0.0.1:0; }
    read -r _ _ address <&"${SERVER[0]}"
    "$1" "$address" || status=1
    kill "$SERVER_PID"
    return $status
}

stage_masked() {
    local mask
    mask=$(mktemp -d)
    python3 scripts/mask_driver.py build gpu-kit/cuda-12.0.txt "$mask" || return
    local -x TELEGPU_LIBS=$mask
    # The mask proves nothing unless the server really loads it.
    LD_DEBUG=libs gpu-kit/telegpud demo --backend cuda 2>&1 | grep "calling init: $mask/libcuda.so" || return
    "${suite[@]}" cuda::
}

# Left out: tests that kill a process, which the sanitizer counts as an error; the slowest ones; and
# callers' kernels, because the sanitizer hangs once it is in the confined compiler's process.
stage_sanitizer() {
    local report=$logs/sanitizer.report polls
    compute-sanitizer --target-processes all --leak-check full --print-limit 0 --show-backtrace no \
        "${suite[@]}" cuda:: --skip a_killed_ --skip large:: --skip kernels:: --skip doctor:: --skip million \
        --skip bench:: >"$report" || return
    # The worker polls with cuEventElapsedTime, whose "not ready" counts as an error. There may be no other.
    polls=$(grep -c 'CUDA_ERROR_NOT_READY.*cuEventElapsedTime' "$report")
    grep -v -e 'CUDA_ERROR_NOT_READY.*cuEventElapsedTime' -e '^=* *$' "$report"
    echo "$polls of the errors are polls"
    grep -q "ERROR SUMMARY: $polls error" "$report"
}

stage_minilm() { python3 scripts/minilm.py check gpu-kit; }

stage_python() { TELEGPU_TEST_BACKEND=cuda python3 -m pytest -q -p no:cacheprovider client/python; }

stage_bench() { gpu-kit/hop && gpu-kit/planning && gpu-kit/targets ${BENCH_PARTS:-}; }

status=0
for stage in ${*:-demo doctor suite cublas examples masked sanitizer minilm python bench}; do
    start=$SECONDS
    if "stage_$stage" >"$logs/$stage.log" 2>&1; then verdict=passed; else verdict=FAILED status=1; fi
    echo "== $stage $verdict in $((SECONDS - start)) s"
    grep -v -e ' INFO ' -e '\.\.\. ok$' -e '^$' "$logs/$stage.log" | tail -n 70
done
exit $status
