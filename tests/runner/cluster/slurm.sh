#!/usr/bin/env bash
# Runs a single-node Slurm on loopback until it is terminated, with its state in the directory $1.
# It requires root, and Debian's slurm-wlm and munge. Use it with SLURM_CONF=$1/slurm.conf.
set -euo pipefail
state_directory=$1
port=${2:-16817}
host_name=$(hostname -s)
mkdir -p "$state_directory"/{state,spool}
head -c 1024 /dev/urandom >"$state_directory/munge.key"
chmod 600 "$state_directory/munge.key"
cat >"$state_directory/slurm.conf" <<CONF
ClusterName=vlbench
SlurmctldHost=$host_name(127.0.0.1)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$state_directory/munge.socket
StateSaveLocation=$state_directory/state
SlurmdSpoolDir=$state_directory/spool
SlurmctldPidFile=$state_directory/slurmctld.pid
SlurmdPidFile=$state_directory/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName=$host_name NodeAddr=127.0.0.1 CPUs=$(env -u OMP_NUM_THREADS nproc)
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
CONF
export SLURM_CONF=$state_directory/slurm.conf
trap 'kill $(jobs -p); wait' EXIT
munged --foreground --force --socket="$state_directory/munge.socket" \
  --key-file="$state_directory/munge.key" --pid-file="$state_directory/munge.pid" \
  --seed-file="$state_directory/munge.seed" &
until [ -S "$state_directory/munge.socket" ]; do kill -0 $!; sleep 0.1; done
slurmctld -D &
slurmd -D &
wait
