# What the parts of .ci/faults share. Each takes the arguments of tests/mpi/jobs.sh, and runs as the
# first process of namespaces of its own, where it may hide files and make devices.
# shellcheck shell=bash
tests=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
. "$tests/mpi/jobs.sh"

if (($$ != 1)); then
    install_debian gcc libc6-dev ibverbs-providers iproute2 mount nftables util-linux
    install_peer openmpi-4 openmpi-5
    as_root=()
    ((EUID == 0)) || as_root=(--map-root-user)
    unshare "${as_root[@]}" --mount --net --pid --fork --kill-child --mount-proc "$0" "$@"
    exit
fi
[[ $(ip -oneline link | grep -c ' UP ') == 0 ]] || { echo "$0 must not be a container's first process" >&2; exit 2; }
ip link set lo up
unset UCX_NET_DEVICES
PATH=$prefix/bin:$target/debug:$PATH:/usr/sbin

# has PATTERN and lacks PATTERN, of the log.
has() { grep -Eq -- "$1" "$log" || complain "nothing matches: $1"; }
lacks() { ! grep -Eq -- "$1" "$log" || complain "something matches: $1"; }

# warned PROCESSES PATTERN: a number of processes that matches have logged this once each.
warned() {
    local who
    who=$(grep -E "] rucx +(WARN|ERROR) .*($2)" "$log" | cut -d' ' -f2) || true
    [[ $(grep -c . <<<"$who") =~ ^($1)$ && ! $(sort <<<"$who" | uniq -d) ]] ||
        complain "not $1 processes have logged once each: $2"
}

# only_warned PROCESSES PATTERN: and nothing else is logged.
only_warned() { warned "$@" && warned "$1" .; }

# mock FILE STATEMENT: builds provider.c into the scratch folder.
mock() {
    mkdir -p "$(dirname "$scratch/$1")"
    gcc -shared -fPIC "-DACT=$2" "$tests/rdma/provider.c" -o "$scratch/$1"
}

# without FILES COMMAND...: runs it as if the system's libraries that match were not installed.
without() {
    local folder status=0
    folder=$(realpath "$(dirname "$(ldconfig -p | awk '/libibverbs.so.1 / { print $NF; exit }')")")
    mkdir -p "$scratch/layer"
    mount -t tmpfs tmpfs "$scratch/layer" && mkdir "$scratch"/layer/{upper,work} &&
        mount -t overlay overlay -o "lowerdir=$folder,upperdir=$scratch/layer/upper,workdir=$scratch/layer/work" "$folder" &&
        [[ $(find "$folder" -maxdepth 2 -name "$1" -print -delete) ]] && "${@:2}" || status=$?
    umount --lazy "$folder" "$scratch/layer"
    return $status
}
