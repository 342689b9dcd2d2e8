#!/bin/bash
# One server on each node, and the workers beside them:
#
#   sbatch --nodes 4 --ntasks-per-node 8 deploy/job.sbatch python train.py
#
# Ranks, sizes and the scheduler's address come from Slurm. Set PINION_DATA to keep the store there.
#
#SBATCH --job-name pinion
# The tasks get slurmd's memlock limit, and not the login node's.
#SBATCH --propagate=NONE
set -euo pipefail

# The token is new for each job. It reaches the tasks in their environment, and so is on no command line.
PINION_TOKEN=$(head -c 32 /dev/urandom | base64)
export PINION_TOKEN

# Server 0 is the scheduler too.
srun --propagate=NONE --overlap --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 kvserver server &
servers=$!

status=0
srun --propagate=NONE --overlap --kill-on-bad-exit "$@" || status=$?

# srun answers SIGTERM by killing its tasks, so the last checkpoint is asked for first.
if [[ ${PINION_DATA:-} ]]; then kvserver checkpoint --join-timeout 30s || status=$?; fi
kill "$servers" 2>/dev/null || true # They may have failed, and the workers have said so.
wait "$servers" || true
exit "$status"
