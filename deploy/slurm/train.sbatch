#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
# Submit from a folder that holds train.py and with-service.sh.
set -euo pipefail

# A shared folder that you can write and Prometheus can read: the targets/ of its configuration.
export PROMETHEUS_TARGETS=${PROMETHEUS_TARGETS:?name the folder in which Prometheus finds its targets}
export MEMWATCH_RUN=$SLURM_JOB_NAME-$SLURM_JOB_ID
# Where compute nodes can reach Alertmanager. Without it, Prometheus relays the alerts.
# export MEMWATCH_ALERTMANAGER=http://alertmanager.invalid:9093

# Each node withdraws its own target, unless the step is killed outright.
trap 'rm -f "$PROMETHEUS_TARGETS/$SLURM_JOB_ID"-*.json' EXIT

srun ./with-service.sh memwatch run torchrun \
  --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$SLURMD_NODENAME:29400" \
  train.py
