# shellcheck shell=bash
# Shared by the scripts that start another scheduler on this host. Source it with their arguments.
# Sets DIR, the state directory, and defines the instance's network namespace. That has loopback
# only, so the instance is unreachable from outside and its ports conflict with nothing.
set -euo pipefail
# shellcheck source=tests/system/packages.sh
. "$(dirname "$0")/../../system/packages.sh"

exit_with_error() {
    echo "$0: $*" >&2
    exit 1
}

[[ $# -eq 2 && $1 =~ ^(up|down)$ ]] || exit_with_error "usage: $0 up|down DIR"
[ "$(id -u)" -eq 0 ] || exit_with_error "must run as root"
DIR=$(realpath -m "$2")
[[ $DIR =~ ^[A-Za-z0-9_./-]+$ ]] || exit_with_error "DIR $DIR may contain only letters, digits and _./-"
NETNS=peer-$(printf %s "$DIR" | cksum | cut -d' ' -f1)

create_namespace() {
    [ ! -e "/run/netns/$NETNS" ] || return 0
    ip netns add "$NETNS"
    ip -n "$NETNS" link set lo up
    # getaddrinfo(AI_ADDRCONFIG) requires an IPv4 address other than 127.0.0.1.
    ip -n "$NETNS" addr add 127.0.0.2/8 dev lo
}

delete_namespace() {
    [ ! -e "/run/netns/$NETNS" ] || ip netns del "$NETNS"
}

run_in_namespace() {
    nsenter "--net=/run/netns/$NETNS" "$@"
}

# print_peer_exports PIDFILE: prints how to enter the namespace and find the server's process.
print_peer_exports() {
    echo "export PEER_ENTER='nsenter --net=/run/netns/$NETNS' PEER_SERVER_PIDFILE=$1"
}

# is_running PIDFILE: succeeds if that process exists in this instance's namespace.
is_running() {
    local pid
    pid=$(tr -dc 0-9 2>/dev/null <"$1") && [ "/proc/$pid/ns/net" -ef "/run/netns/$NETNS" ]
}

# stop_daemon PIDFILE: sends SIGTERM, and SIGKILL after 15 s.
stop_daemon() {
    if is_running "$1"; then
        local pid
        pid=$(tr -dc 0-9 <"$1")
        kill "$pid"
        for _ in $(seq 150); do
            is_running "$1" || break
            sleep 0.1
        done
        ! is_running "$1" || kill -KILL "$pid" || true
    fi
    rm -f "$1"
}

# wait_until COMMAND...: retries COMMAND for up to 60 s.
wait_until() {
    local deadline=$((SECONDS + 60))
    until "$@" >/dev/null 2>&1; do
        [ $SECONDS -lt $deadline ] || exit_with_error "timed out on '$*'; see the logs in $DIR"
        sleep 0.1
    done
}
