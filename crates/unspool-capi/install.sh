#!/bin/sh
# Installs the header, both libraries and the pkg-config file under PREFIX.
# It builds the libraries first, unless BUILT names a folder that holds them.
set -eu

prefix=${1:?usage: install.sh PREFIX [BUILT]}
crate=$(cd "$(dirname "$0")" && pwd)
manifest=$crate/Cargo.toml
built=${2:-}
if [ -z "$built" ]; then
    cargo build --release --manifest-path "$manifest"
    target=$(cargo metadata --format-version 1 --no-deps --manifest-path "$manifest" |
        sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
    built=$target/release
fi
version=$(cargo pkgid --manifest-path "$manifest" | sed 's/.*[#@]//')

install -d "$prefix/include" "$prefix/lib/pkgconfig"
install -m 644 "$crate/include/unspool.h" "$prefix/include"
install -m 644 "$built/libunspool_capi.a" "$prefix/lib"
install -m 755 "$built/libunspool_capi.so" "$prefix/lib"
sed "s/@VERSION@/$version/" "$crate/unspool.pc.in" >"$prefix/lib/pkgconfig/unspool.pc"
