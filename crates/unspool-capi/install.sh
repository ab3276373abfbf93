#!/bin/sh
# Installs the header, both libraries and the pkg-config file under PREFIX, and from a checkout the stand-in for libunwind.
# It builds the libraries first, unless BUILT names a folder that holds them.
set -eu

prefix=${1:?usage: install.sh PREFIX [BUILT]}
crate=$(cd "$(dirname "$0")" && pwd)
manifest=$crate/Cargo.toml
built=${2:-}
stand_in=$built/libunspool_libunwind.so
if [ -z "$built" ]; then
    cargo build --release --manifest-path "$manifest"
    target=$(cargo metadata --format-version 1 --no-deps --manifest-path "$manifest" |
        sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
    built=$target/release
    stand_in=$target/small/libunspool_libunwind.so
    # With its other crate type, Cargo would leave out link-time optimisation.
    [ ! -d "$crate/../unspool-libunwind" ] ||
        cargo rustc --profile small --crate-type cdylib --manifest-path "$crate/../unspool-libunwind/Cargo.toml"
fi
version=$(cargo pkgid --manifest-path "$manifest" | sed 's/.*[#@]//')

install -d "$prefix/include" "$prefix/lib/pkgconfig"
install -m 644 "$crate/include/unspool.h" "$prefix/include"
install -m 644 "$built/libunspool_capi.a" "$prefix/lib"
[ ! -e "$stand_in" ] || install -m 755 "$stand_in" "$prefix/lib"

# Cargo's shared library has no soname, so that it can be used where it was built. This one is
# linked from the archive. Its number changes only if the ABI breaks.
soname=libunspool_capi.so.1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
echo 'UNSPOOL_1 { global: unspool_*; local: *; };' >"$work/exports"
link() {
    "${CC:-cc}" -shared -o "$work/$soname" -Wl,-soname,"$soname" -Wl,--version-script,"$work/exports" \
        -Wl,--gc-sections,--strip-debug,-z,defs,-z,noexecstack "$@" \
        -Wl,--whole-archive "$built/libunspool_capi.a" -Wl,--no-whole-archive -lpthread -lm -ldl
}
# Not every linker can read the script, which only saves memory.
link -T "$crate/first-walk.ld" 2>/dev/null || link
install -m 755 "$work/$soname" "$prefix/lib"
ln -sf "$soname" "$prefix/lib/libunspool_capi.so"

sed "s/@VERSION@/$version/" "$crate/unspool.pc.in" >"$prefix/lib/pkgconfig/unspool.pc"
