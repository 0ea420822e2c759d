# What the stages of .ci/run need. Each function installs one thing, and is quick once that is there.

export CARGO_TARGET_DIR PIP_DISABLE_PIP_VERSION_CHECK=1
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
tools=$CARGO_TARGET_DIR/ci-python
torch_tools=$CARGO_TARGET_DIR/ci-python-exports
newest_nvrtc=$CARGO_TARGET_DIR/ci-python-nvrtc

# need_rust_tool SUBCOMMAND COMPONENT
need_rust_tool() {
    cargo "$1" --version >/dev/null 2>&1 || rustup component add "$2"
}

# need_debian PROGRAM:PACKAGE...
need_debian() {
    local pair missing=()
    for pair in "$@"; do
        PATH=$PATH:/usr/sbin command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    ((${#missing[@]})) || return 0
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# need_environment FOLDER REQUIREMENTS
need_environment() {
    cmp --quiet "$2" "$1/requirements.txt" && return
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --no-compile -r "$2"
    cp "$2" "$1/requirements.txt"
}

need_python() {
    need_environment "$tools" scripts/requirements.txt
}

need_pytorch() {
    need_environment "$torch_tools" scripts/requirements-exports.txt
}

# The build of the tests makes them. A plain `cargo build` has other features, and would compile everything again.
need_binaries() {
    cargo build --workspace --test suite --example scoring_service --quiet
    export TELEGPU_BIN_DIR=$CARGO_TARGET_DIR/debug
}

need_deploy_programs() {
    local programs=$CARGO_TARGET_DIR/ci-programs
    export PATH=$programs/bin:$programs/usr/bin:$PATH:/usr/sbin
    need_debian haproxy:haproxy ps:procps strace:strace systemd-analyze:systemd
    if ! [ -d "$programs/conda-meta" ]; then
        hash micromamba || { echo "install micromamba, which fetches these programs from conda-forge" >&2; return 1; }
        micromamba create --quiet --yes --prefix "$programs" --override-channels --channel conda-forge \
            buf=1.66.0 docker-compose=5.5.1 etcd grpcurl=1.9.3 kubernetes-client=1.34.3 kubernetes-server=1.34.3 kustomize=5.8.1
    fi
    if ! hash promtool 2>/dev/null; then
        # The package is only unpacked, since installing it would start a service.
        apt-get update -qq
        (cd "$programs" && apt-get download -qq prometheus && dpkg-deb --extract prometheus_*.deb .)
    fi
}
