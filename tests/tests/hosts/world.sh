# What scenes are built of. A node is a network namespace, and all of them end with the scene.
# shellcheck shell=bash
# shellcheck disable=SC2016 # What is in single quotes is for another program to expand.
# shellcheck disable=SC2034 # The scripts that follow this one use its variables.
set -euo pipefail

node() {
    for name; do
        ip netns add "$name"
        on "$name" sysctl -qw net.ipv6.conf.{all,default}.accept_dad=0
        ip -n "$name" link set lo up
        cat /proc/sys/kernel/random/uuid >"/run/$name.id"
    done
}

on() { ip netns exec "$@"; }

# wire NODE DEVICE ADDRESS NODE DEVICE ADDRESS: an address may be -, for none.
wire() {
    ip -n "$1" link add "$2" type veth peer name "$5" netns "$4"
    device "${@:1:3}"
    device "${@:4:3}"
}

device() {
    [[ $3 == - ]] || ip -n "$1" address add "$3" dev "$2"
    ip -n "$1" link set "$2" up
}

# dead_end NODE DEVICE ADDRESS: a device that is up and leads nowhere.
dead_end() { wire "$@" "$1" "$2-end" -; }

# Nodes a and b on one wire.
wired() {
    node a b
    wire a eth0 192.0.2.1/24 b eth0 192.0.2.2/24
}

# Nodes a and b on either side of a router.
routed() {
    node a b router
    wire a eth0 192.0.2.2/24 router to-a 192.0.2.1/24
    wire b eth0 198.51.100.2/24 router to-b 198.51.100.1/24
    ip -n a route add default via 192.0.2.1
    ip -n b route add default via 198.51.100.1
    on router sysctl -qw net.ipv4.ip_forward=1
}

# Node a has a private address behind the router, which b knows no way to.
translated() {
    routed
    ip -n b route del default
    nat router postrouting oifname to-b masquerade random
}

rule() {
    on "$1" nft -f - <<<"table inet $2 { chain $3 { type $2 hook $3 priority 0; ${*:4}; }; }"
}

# filter NODE HOOK RULE...
filter() { rule "$1" filter "${@:2}"; }
nat() { rule "$1" nat "${@:2}"; }
unfilter() { on "$1" nft delete table inet filter; }

# The local port of a node's only connection.
port() { on "$1" ss -Htn state established | awk '{ sub(/.*:/, "", $3); print $3 }'; }

begin_world() {
    mount -t tmpfs tmpfs /run
    ip link set lo up
    install /dev/stdin /run/init <<<$'#!/bin/sh\n"$@" || test $? = 137'
}

# The places of a rank. Each runs the words that follow it.

here() { exec "$@"; }

# container NODE: in that node's network.
container() { exec ip netns exec "$@"; }

# machine NODE: the same, under what seems to be another kernel.
machine() {
    container "$1" sh -ec 'mount --bind "$0" /proc/sys/kernel/random/boot_id; exec "$@"' "/run/$1.id" "${@:2}"
}

# These follow a place. In a PID namespace the rank is the second process: the first cannot kill itself.
own_pids='unshare --pid --fork --kill-child --mount-proc /run/init'
own_users='unshare --user --map-root-user'
