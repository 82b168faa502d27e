#!/bin/bash
# Single-host Grid Engine from Debian's packages, tuned for short jobs, with 64 slots. Used as
# slurm.sh is. The exports put the binaries first on PATH, because /usr/bin has slow shell wrappers.
# shellcheck source=tests/bench/peers/common.sh
. "$(dirname "$0")/common.sh"

LIB=/usr/lib/gridengine
SHARE=/usr/share/gridengine
COMMON=$DIR/default/common
EXECD_PID=$DIR/execd/localhost/execd.pid

# override_keys KEY=VALUE...: copy a "key value" configuration from stdin, replacing those keys.
override_keys() {
    local pair edits=()
    for pair; do edits+=(-e "s|^${pair%%=*}[[:space:]].*|${pair%%=*} ${pair#*=}|"); done
    sed -e ':join' -e '/\\$/{N;s/\\\n *//;b join' -e '}' "${edits[@]}"
}

create_cell() {
    mkdir -p "$COMMON" "$DIR"/{spooldb,qmaster/job_scripts,execd}
    ln -sfn $SHARE/util "$DIR/util"
    override_keys admin_user=none ignore_fqdn=true spooling_params="$DIR/spooldb" binary_path=$LIB \
        qmaster_spool_dir="$DIR/qmaster" <$SHARE/default-bootstrap >"$COMMON/bootstrap"
    echo localhost >"$COMMON/act_qmaster"
    echo "localhost $(hostname)" >"$COMMON/host_aliases"
    override_keys execd_spool_dir="$DIR/execd" mailer=/bin/true administrator_mail=none \
        min_uid=0 min_gid=0 login_shells=none finished_jobs=0 max_aj_tasks=100000 max_aj_instances=100000 \
        gid_range=64000-65000 'reporting_params=accounting=false reporting=false' \
        <$SHARE/default-configuration >"$DIR/global.conf"
    run_in_namespace spoolinit berkeleydb libspoolb "$DIR/spooldb" init
    run_in_namespace spooldefaults configuration "$DIR/global.conf"
    run_in_namespace spooldefaults complexes $SHARE/util/resources/centry
    run_in_namespace spooldefaults usersets $SHARE/util/resources/usersets
    run_in_namespace spooldefaults managers root
}

create_queue() {
    run_in_namespace qconf -as localhost
    run_in_namespace qconf -ssconf | override_keys schedule_interval=0:0:1 flush_submit_sec=1 flush_finish_sec=1 \
        job_load_adjustments=NONE load_adjustment_decay_time=0:0:0 schedd_job_info=false \
        report_pjob_tickets=FALSE >"$DIR/sched.conf"
    run_in_namespace qconf -Msconf "$DIR/sched.conf"
    run_in_namespace qconf -sq | override_keys qname=all.q hostlist=localhost slots=64 load_thresholds=NONE \
        shell=/bin/sh shell_start_mode=unix_behavior pe_list=NONE >"$DIR/queue.conf"
    run_in_namespace qconf -Aq "$DIR/queue.conf"
}

is_queue_ready() { run_in_namespace qselect -q all.q && ! run_in_namespace qselect -qs u; }

start_instance() {
    echo 'gridengine-common shared/gridengineconfig boolean false' | debconf-set-selections
    install_debian gridengine-master gridengine-exec gridengine-client iproute2
    create_namespace
    eval "$(print_exports)"
    [ -e "$DIR/spooldb/sge" ] || create_cell
    is_running "$DIR/qmaster/qmaster.pid" || run_in_namespace sge_qmaster
    wait_until run_in_namespace qconf -sh
    run_in_namespace qconf -sq all.q >/dev/null 2>&1 || create_queue
    is_running "$EXECD_PID" || run_in_namespace sge_execd
    wait_until is_queue_ready
}

print_exports() {
    echo "export SGE_ROOT=$DIR SGE_CELL=default SGE_QMASTER_PORT=6444 SGE_EXECD_PORT=6445"
    echo "export PATH=$LIB:\$PATH"
    print_peer_exports "$DIR/qmaster/qmaster.pid"
}

stop_instance() {
    stop_daemon "$EXECD_PID"
    stop_daemon "$DIR/qmaster/qmaster.pid"
    delete_namespace
}

if [ "$1" = up ]; then
    start_instance >&2
    print_exports
else
    stop_instance
fi
