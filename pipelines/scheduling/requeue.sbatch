#!/usr/bin/env bash
# sbatch requeue.sbatch PIPELINE.yaml [OPTIONS]
# Slurm itself requeues a job that is pre-empted. This one also requeues itself a minute before its time is up.
#SBATCH --job-name=tilepipe
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append

is_out_of_time=
trap 'is_out_of_time=1; kill -TERM "$run"' USR1
trap 'kill -TERM "$run"' TERM

# In the background, since bash runs a trap only between commands.
tilepipe run "$@" --report "tilepipe-$SLURM_JOB_ID.json" &
run=$!
wait "$run"
status=$?
# A trap ends the wait, but not the run.
while kill -0 "$run" 2>/dev/null; do
  wait "$run"
  status=$?
done

if [[ $is_out_of_time && $status == 143 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
