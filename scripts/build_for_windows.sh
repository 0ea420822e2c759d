#!/usr/bin/env bash
# Builds the telegpu command for Windows, on Linux with MinGW, and prints its path.
#
# With `rustup target add x86_64-pc-windows-gnu`, a plain `cargo build --target` does the same. This script needs no
# download from rustup: it builds the standard library from conda-forge's copy of its source.
set -euo pipefail
cd "$(dirname "$0")/.."
target=x86_64-pc-windows-gnu
folder=$(realpath -m "${CARGO_TARGET_DIR:-target}")/ci-windows
version=$(rustc --version | cut -d ' ' -f 2)
source=$folder/rust-src-$version
[ -d "$source" ] ||
    micromamba create --quiet --yes --no-deps --prefix "$source" --override-channels --channel conda-forge "rust-src=$version" >&2
library=$source/lib/rustlib/src/rust/library

# The linker wants these two objects, which cargo does not build with the library.
export RUSTC_BOOTSTRAP=1
mkdir -p "$folder/startup"
for name in rsbegin rsend; do
    rustc --target $target --emit obj -o "$folder/startup/$name.o" "$library/rtstartup/$name.rs"
done
__CARGO_TESTS_ONLY_SRC_ROOT=$library CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUSTFLAGS="-L $folder/startup" \
    cargo build -Zbuild-std --quiet --locked --target $target --target-dir "$folder/build" --no-default-features --bin telegpu
echo "$folder/build/$target/debug/telegpu.exe"
