#!/usr/bin/env bash
# Run a command beside a one-node Slurm cluster of its own. It needs root, and Debian's slurm-wlm, munge and iproute2.
# The cluster lives in namespaces whose only network is loopback, and it ends with the command.
set -euo pipefail
if [ -z "${SLURM_FOLDER:-}" ]; then
    for program in slurmctld slurmd munged ip; do
        command -v $program > /dev/null || { echo "No $program. Run: apt-get install slurm-wlm munge iproute2" >&2; exit 1; }
    done
    SLURM_FOLDER=$(mktemp -d)
    export SLURM_FOLDER
    trap 'rm -rf "$SLURM_FOLDER"' EXIT
    unshare --net --uts --pid --fork --mount-proc --kill-child bash "$0" "$@"
    exit
fi

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm resolves no name unless there is an address besides 127.0.0.1
chmod 755 "$SLURM_FOLDER"
mungekey --keyfile "$SLURM_FOLDER/munge.key"
munged --force --key-file "$SLURM_FOLDER/munge.key" --socket "$SLURM_FOLDER/munge.socket" \
    --pid-file "$SLURM_FOLDER/munge.pid" --log-file "$SLURM_FOLDER/munge.log" --seed-file "$SLURM_FOLDER/munge.seed"

export SLURM_CONF=$SLURM_FOLDER/slurm.conf
cat > "$SLURM_CONF" << END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$SLURM_FOLDER/munge.socket,cred_expire=10
StateSaveLocation=$SLURM_FOLDER/state
SlurmdSpoolDir=$SLURM_FOLDER/spool
SlurmctldPidFile=$SLURM_FOLDER/slurmctld.pid
SlurmdPidFile=$SLURM_FOLDER/slurmd.pid
SlurmctldLogFile=$SLURM_FOLDER/slurmctld.log
SlurmdLogFile=$SLURM_FOLDER/slurmd.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
MpiDefault=none
SelectType=select/cons_tres
KillWait=5
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1 RealMemory=16384
PartitionName=normal Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2 PreemptMode=OFF
END
slurmctld
slurmd
for _ in $(seq 60); do
    if [ "$(sinfo --noheader --partition normal --format %T)" = idle ]; then
        "$@"
        exit
    fi
    sleep 1
done
tail "$SLURM_FOLDER"/*.log >&2
exit 1
