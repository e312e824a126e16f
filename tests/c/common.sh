# What the scripts of this folder share. `run` sets PREFIX, UCX122, UCX113 and SCRATCH for them.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "$0")"

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

cc=(gcc -std=gnu11 -D_GNU_SOURCE -g -O1 -Wall -Wextra -Werror -Wno-missing-field-initializers
    -Wno-missing-braces -pthread -I "$PREFIX/include")

# compile OUTPUT ARGUMENT...: builds a program that finds the prefix, unless LD_LIBRARY_PATH is set.
compile() {
    "${cc[@]}" -o "$SCRATCH/$1" "${@:2}" -L "$PREFIX/lib" -lucp -lucs -luct -lucm \
        "-Wl,--enable-new-dtags,-rpath,$PREFIX/lib"
}

# Builds the tests of the API, once.
build_api() {
    [[ ! -e $SCRATCH/api ]] || return 0
    mkdir -p "$SCRATCH/objects"
    printf '%s\0' "$PWD"/api/*.c | (cd "$SCRATCH/objects" && xargs -0 -n 4 -P "$(nproc)" "${cc[@]}" -c)
    compile api "$SCRATCH"/objects/*.o
}

# expect FILE PATTERN: some line of the file matches.
expect() {
    grep -Eq -- "$2" "$1" || { cat "$1" >&2; fail "no line of $1 matches: $2"; }
}

# same WHAT EXPECTED FOUND: two files are equal.
same() {
    diff "$2" "$3" >&2 || fail "$1 (< expected, > found)"
}
