#!/bin/bash
# Single-host Slurm from Debian's packages, tuned for short jobs, with 64 declared CPUs.
#
#   eval "$(slurm.sh up DIR)"   installs and starts it; every parent of DIR must be world-searchable
#   $PEER_ENTER sbatch job.sh   runs a client in its network namespace
#   slurm.sh down DIR           stops it, and keeps DIR; cancel its jobs first
# shellcheck source=tests/bench/peers/common.sh
. "$(dirname "$0")/common.sh"

write_configuration() {
    mkdir -p "$DIR"/{state,spool,munge}
    [ -e "$DIR/munge/key" ] || (umask 077; head -c 128 /dev/urandom >"$DIR/munge/key")
    cat >"$DIR/slurm.conf" <<EOF
ClusterName=bench
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$DIR/munge/socket
StateSaveLocation=$DIR/state
SlurmdSpoolDir=$DIR/spool
SlurmctldPidFile=$DIR/slurmctld.pid
SlurmdPidFile=$DIR/slurmd.pid
SlurmctldLogFile=$DIR/slurmctld.log
SlurmdLogFile=$DIR/slurmd.log
SlurmctldDebug=error
SlurmdDebug=error
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
AccountingStorageType=accounting_storage/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/none
PriorityType=priority/basic
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerType=sched/backfill
SchedulerParameters=${SLURM_SCHED_PARAMS:-batch_sched_delay=0,sched_min_interval=0,sched_interval=1,default_queue_depth=200,bf_continue}
MaxJobCount=500000
MaxArraySize=100001
MinJobAge=10
MessageTimeout=60
ReturnToService=2
SlurmdParameters=config_overrides
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=64 RealMemory=16000
PartitionName=batch Nodes=ALL Default=YES MaxTime=INFINITE State=UP
EOF
    # slurmd loads a cgroup plugin even when nothing uses one; make it inert.
    printf 'CgroupPlugin=cgroup/v1\nCgroupAutomount=no\nCgroupMountpoint=%s\n' \
        "$DIR/no-cgroup" >"$DIR/cgroup.conf"
}

is_node_ready() { run_in_namespace sinfo -h -o %t | grep -Eqx 'idle|mix|alloc'; }

start_instance() {
    install_debian slurmctld slurmd slurm-client munge iproute2
    write_configuration
    create_namespace
    export SLURM_CONF=$DIR/slurm.conf
    is_running "$DIR/munged.pid" || run_in_namespace /usr/sbin/munged --force --num-threads=10 \
        --key-file="$DIR/munge/key" --socket="$DIR/munge/socket" --seed-file="$DIR/munge/seed" \
        --pid-file="$DIR/munged.pid" --log-file="$DIR/munged.log"
    is_running "$DIR/slurmctld.pid" || run_in_namespace /usr/sbin/slurmctld
    is_running "$DIR/slurmd.pid" || run_in_namespace /usr/sbin/slurmd
    wait_until is_node_ready
}

print_exports() {
    echo "export SLURM_CONF=$DIR/slurm.conf"
    print_peer_exports "$DIR/slurmctld.pid"
}

stop_instance() {
    stop_daemon "$DIR/slurmd.pid"
    stop_daemon "$DIR/slurmctld.pid"
    stop_daemon "$DIR/munged.pid"
    delete_namespace
}

if [ "$1" = up ]; then
    start_instance >&2
    print_exports
else
    stop_instance
fi
