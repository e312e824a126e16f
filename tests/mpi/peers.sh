# Installs the MPIs and UCX that rucx is tested with, and builds the checked programs. To be sourced.
# Debian's go where apt puts them, and the rest under the target folder.
# shellcheck shell=bash

here=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
target=$(realpath -m "${CARGO_TARGET_DIR:-$here/../../target}")
peers=$target/peers

# Debian has the first two, and conda-forge the others.
MPIS=(openmpi-4 mpich-4 openmpi-5 mpich-5)

install_debian() {
    local package missing=() as_root=(env DEBIAN_FRONTEND=noninteractive)
    for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    # Two suites may run at once.
    as_root+=(flock "$here/peers.sh")
    "${as_root[@]}" apt-get update -q
    "${as_root[@]}" apt-get install -qy --no-install-recommends "${missing[@]}"
}

# install_conda FOLDER PROGRAM PACKAGE...: installs into $peers/FOLDER, unless PROGRAM is there.
install_conda() {
    local installer
    [[ -x $peers/$1/bin/$2 ]] && return
    installer=$(type -P micromamba || type -P mamba || type -P conda) || {
        echo "cannot install $1: none of micromamba, mamba and conda is on PATH" >&2
        return 1
    }
    echo "installing ${*:3} into $peers/$1"
    "$installer" create --quiet --yes --override-channels --channel conda-forge --prefix "$peers/$1" "${@:3}"
}

# install_peer NAME...: each is one of MPIS, or ucx-1.22.
install_peer() {
    local peer
    for peer; do
        case $peer in
            openmpi-4) install_debian gcc libc6-dev openmpi-bin libopenmpi-dev ;;
            mpich-4) install_debian gcc libc6-dev mpich libmpich-dev ;;
            openmpi-5) install_conda "$peer" mpiexec openmpi=5 ucx=1.22 ;;
            mpich-5) install_conda "$peer" mpiexec mpich=5 ucx=1.22 ;;
            ucx-1.22) install_conda "$peer" ucx_info ucx=1.22 ;;
            *) echo "unknown peer $peer; there are ${MPIS[*]} and ucx-1.22" >&2 && return 2 ;;
        esac
    done
}

# tool MPI NAME: prints the path of that MPI's mpicc, mpirun, oshcc or oshrun.
tool() {
    case $1/$2 in
        *-4/osh*) echo "/usr/bin/$2" ;;
        *-4/*) echo "/usr/bin/$2.${1%-4}" ;;
        *) echo "$peers/$1/bin/$2" ;;
    esac
}

# compile OUTPUT SOURCE COMPILER [FLAG]...: prints OUTPUT, which is built if any source is newer.
compile() {
    if [[ ! -e $1 || $(find "$here/src" -newer "$1" \( -name "$2" -o -name '*.h' \)) ]]; then
        mkdir -p "${1%/*}"
        # conda-forge's wrappers would look for its own compiler.
        OMPI_CC=gcc OSHMEM_CC=gcc MPICH_CC=gcc \
            "$3" -std=gnu2x -O2 -g -Wall -Wextra -Werror -pthread "$here/src/$2" "${@:4}" -o "$1" >&2 || return
    fi
    echo "$1"
}

# Prints the path of the preload that makes idle ranks give up their cores.
yielding() { compile "$target/mpi/yield.so" yield.c gcc -shared -fPIC; }

# program MPI NAME [FLAG]...: prints the path of src/NAME.c as built for that MPI.
program() {
    local wrapper=mpicc flags=()
    [[ $2 == shmem ]] && wrapper=oshcc
    # As in conda-forge's own programs, the search path outranks LD_LIBRARY_PATH and leads to UCX.
    [[ $1 == *-5 ]] && flags=("-Wl,--disable-new-dtags,-rpath,$peers/$1/lib")
    compile "$target/mpi/$1/$2" "$2.c" "$(tool "$1" $wrapper)" "${flags[@]}" "${@:3}"
}
