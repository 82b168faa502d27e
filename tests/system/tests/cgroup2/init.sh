#!/bin/busybox sh
# shellcheck shell=sh
# The guest's init process: a one-node site in a delegated cgroup, as systemd would create it.
/bin/busybox --install -s /bin
export PATH=/bin HOME=/root
mkdir -p /proc /sys /dev /tmp /root /etc
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup /sys/fs/cgroup
echo 'root:x:0:0::/root:/bin/sh' >/etc/passwd
echo 'root:x:0:' >/etc/group
mknod /dev/nvidia0 c 195 0
mknod /dev/nvidia1 c 195 1
ip link set lo up
hostname guest
cd /root || exit

service_cgroup=/sys/fs/cgroup/service
echo '+cpu +memory' >/sys/fs/cgroup/cgroup.subtree_control
mkdir $service_cgroup
hansa demo up --dir grid --sites 1 --nodes 0
# shellcheck disable=SC1091
. grid/site1/env
hansa token >node.token
start_agent() {
    sh -c 'echo $$ >"$0/cgroup.procs"; exec hansa agent --dir node --cpus 2 --gpus 2 --token-file node.token' "$1" &
}
start_agent $service_cgroup
until hansa nodes --json | grep -q '"free"'; do sleep 1; done

# run_job LABEL RESOURCES: runs the script on stdin, and prints its exit status and last output line.
run_job() {
    id=$(qsub -j oe -o job.out -l "$2")
    hansa wait "$id" >/dev/null 2>&1
    echo "RESULT $1 $(qstat -xf "$id" | sed -n 's/.*Exit_status = //p') $(tail -n 1 job.out)"
}

run_job limits ncpus=1,mem=64mb <<'JOB'
cd "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
echo $(cat cpu.max memory.max) "${PWD%/*/*}"
JOB
run_job memory mem=32mb <<'JOB'
dd if=/dev/zero of=/dev/null bs=200M count=1; sleep 600
JOB

# There is no driver, so opening an allowed device fails with "no such device".
cat >gpu-job.sh <<'JOB'
echo "$CUDA_VISIBLE_DEVICES" $(cat /dev/nvidia0 /dev/nvidia1 2>&1 | grep 'not permitted' | grep -o 'nvidia.')
JOB
run_job gpus select=1:ngpus=1 <gpu-job.sh

kill -9 $!
start_agent $service_cgroup/daemons
run_job litter ncpus=1 <<'JOB'
(setsid env -i sleep 600 &)
JOB
echo "RESULT left $(pidof sleep | wc -w) $(find $service_cgroup -mindepth 2 -type d | wc -l)"

# cgroup v1 can be mounted alongside v2, to use its devices controller.
kill -9 $!
for controller in cpuacct devices; do
    mkdir /tmp/$controller
    mount -t cgroup -o $controller cgroup /tmp/$controller
done
start_agent $service_cgroup/daemons
run_job gpus select=1:ngpus=1 <gpu-job.sh
echo "RESULT v1 $(find /tmp/devices -name 'hansa-*' | wc -l)"
poweroff -f
