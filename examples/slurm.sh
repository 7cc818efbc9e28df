#!/usr/bin/env bash
# Usage: sbatch [--nodes=N] examples/slurm.sh CONFIG... [--set key.path=value]...
# Trains on several hosts. Near the time limit, or when pre-empted, the run saves and the job goes back into the queue,
# from where the same command resumes it. output_dir must be on a file system that all hosts share.
#SBATCH --job-name=shardwise
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# The ranks get these too. This shell only has to live until they have saved.
trap : TERM USR1

# --wait ends the job after a rank has died. --kill-on-bad-exit could replace a slower rank's 75 with another status.
srun --mpi=pmix --wait=120 --gpu-bind=none --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" shardwise train "$@"
status=$?

# 75 is "saved and stopped". A job that is no longer running was cancelled, or Slurm has requeued it already.
if ((status == 75)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
