#!/usr/bin/env bash
# Installs what `cargo xtask cross-test` needs on Debian 12. With --check, only what type checks do.
set -euo pipefail
cache=~/.cache/stackloom
create() {
    micromamba create --quiet --yes --channel conda-forge --prefix "$@"
}

# conda-forge has no standard library for MinGW, so that one is built from its source.
if [ ! -x "$cache/rust-cross/bin/cargo" ]; then
    create "$cache/rust-cross" {rust,rust-src}=1.94.0 \
        rust-std-{x86_64-pc-windows-msvc,aarch64-unknown-linux-gnu,aarch64-apple-darwin}=1.94.0
fi
[ "${1:-}" = --check ] && exit

packages=(wine wine64 gcc-mingw-w64-x86-64-win32 gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user)
if ! dpkg --status "${packages[@]}" > /dev/null 2>&1; then
    apt-get install -y -qq --no-install-recommends "${packages[@]}"
fi

bash "$(dirname "$0")/setup.d/winpy.sh"
for version in 3.9 3.10 3.11 3.13 3.14; do
    build="*"
    case $version in 3.13 | 3.14) build="*_cp${version/./}" ;; esac
    if [ ! -f "$cache/winpy-$version/python.exe" ]; then
        CONDA_OVERRIDE_WIN=10 create "$cache/winpy-$version" --platform win-64 "python=$version.*=$build"
        # It holds only pip, and would hide Lib, since letter case counts here.
        rm -rf "$cache/winpy-$version/lib"
    fi
done

export WINEPREFIX=$cache/wine WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=;winemenubuilder.exe=d"
random=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
if [ ! -f "$WINEPREFIX/system.reg" ]; then
    wine winecfg -v win10
fi
# Rust's standard library imports this function, which Wine 8 lacks.
if [ ! -f "$random" ]; then
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > "$WINEPREFIX/random.def"
    x86_64-w64-mingw32-gcc -shared -o "$random" "$WINEPREFIX/random.def"
fi
