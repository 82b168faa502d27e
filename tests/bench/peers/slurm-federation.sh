#!/bin/bash
# Two federated Slurm clusters, which use the network namespace, munge and settings of slurm.sh.
# Usage: slurm-federation.sh up|down DIR
# shellcheck source=tests/bench/peers/common.sh
. "$(dirname "$0")/common.sh"

single=$(dirname "$0")/slurm.sh
# The benchmark kills every process in the namespace before it runs `down`.
[ "$1" = up ] || exec bash "$single" down "$DIR"

install_debian slurmdbd mariadb-server >&2
exports=$(bash "$single" up "$DIR")
eval "$exports"
exec 3>&1 >&2
trap 'ip netns pids "$NETNS" | xargs -r kill -KILL' EXIT

run_in_namespace scontrol shutdown
mariadb-install-db --no-defaults --user=root --datadir="$DIR/db" >/dev/null
run_in_namespace setsid -f mariadbd --no-defaults --user=root --datadir="$DIR/db" --socket="$DIR/db.sock" \
    --bind-address=127.0.0.1 --skip-grant-tables --innodb-buffer-pool-size=1G >/dev/null 2>&1 3>&-
wait_until mariadb-admin --no-defaults --socket="$DIR/db.sock" ping

(umask 077 && cat >"$DIR/slurmdbd.conf") <<END
AuthType=auth/munge
AuthInfo=socket=$DIR/munge/socket
DbdHost=localhost
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
PidFile=$DIR/slurmdbd.pid
LogFile=$DIR/slurmdbd.log
END
port=7000
for cluster in one two; do
    port=$((port + 2))
    mkdir -p "$DIR/$cluster"/{state,spool}
    cp "$DIR/cgroup.conf" "$DIR/$cluster"
    sed -E "/^(ClusterName|AccountingStorageType)=/d; /^AuthInfo/!s|$DIR/|$DIR/$cluster/|" \
        "$DIR/slurm.conf" >"$DIR/$cluster/slurm.conf"
    cat >>"$DIR/$cluster/slurm.conf" <<END
ClusterName=$cluster
SlurmctldPort=$port
SlurmdPort=$((port + 1))
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass=$DIR/munge/socket
END
done
run_in_namespace slurmdbd 3>&-

export SLURM_CONF=$DIR/one/slurm.conf
wait_until run_in_namespace sacctmgr show cluster
run_in_namespace sacctmgr -i add cluster one two
for cluster in two one; do
    SLURM_CONF=$DIR/$cluster/slurm.conf
    run_in_namespace sh -c 'slurmctld && slurmd' 3>&-
    wait_until run_in_namespace sh -c 'sinfo | grep idle'
done
run_in_namespace sacctmgr -i add federation grid clusters=one,two
wait_until run_in_namespace sh -c 'scontrol show federation | grep "^Sibling.*FedState:ACTIVE.*Synced:Yes"'

trap - EXIT
cat >&3 <<END
$exports
export SLURM_CONF=$SLURM_CONF PEER_SERVER_PIDFILE=$DIR/one/slurmctld.pid
END
