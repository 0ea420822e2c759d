#!/usr/bin/env bash
# Puts NVIDIA's perf_analyzer, unmodified, into a Python environment as bin/perf_analyzer.
set -euo pipefail
environment=$(realpath "${1:?usage: $0 VENV}")
version=2.60.0
home=$environment/perf-analyzer-$version
program=$home/perf_analyzer/bin/perf_analyzer

# Without the platform, pip takes a placeholder wherever glibc is older than the wheel's.
[ -f "$program" ] || "$environment/bin/pip" install --quiet --disable-pip-version-check --no-deps \
    --platform manylinux_2_38_x86_64 --target "$home" "perf-analyzer==$version"
chmod +x "$program"

loader=
if ! "$program" --version >/dev/null 2>&1; then
    command -v micromamba >/dev/null ||
        { echo "perf_analyzer needs glibc 2.38; install micromamba, which can fetch one" >&2; exit 1; }
    libc=$home/libc/x86_64-conda-linux-gnu/sysroot/lib64
    [ -d "$libc" ] || micromamba create --quiet --yes --prefix "$home/libc" --channel conda-forge sysroot_linux-64=2.39 libstdcxx
    loader=$(printf '%q ' "$libc/ld-linux-x86-64.so.2" --library-path "$libc:$home/libc/lib")
fi
printf '#!/usr/bin/env bash\nexec %s%q "$@"\n' "$loader" "$program" >"$environment/bin/perf_analyzer"
chmod +x "$environment/bin/perf_analyzer"
"$environment/bin/perf_analyzer" --version >/dev/null 2>&1
