#!/usr/bin/env bash
# sbatch nodes.sbatch INTERFACE PIPELINE.yaml [OPTIONS]
# One Dask cluster on all of the job's GPUs. INTERFACE is the nodes' private network, such as ib0.
# Submit it from a folder that all nodes share. To resume, submit it again.
#SBATCH --job-name=tilepipe
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=64
#SBATCH --mem=256G
#SBATCH --time=04:00:00
set -euo pipefail

file=$PWD/scheduler-$SLURM_JOB_ID.json
common=(--scheduler-file "$file" --interface "$1" --no-dashboard --dashboard-address 127.0.0.1:0)
shift
rm -f "$file"  # a requeued job has the same number
trap 'kill $(jobs -p); wait; rm -f "$file"' EXIT

dask scheduler "${common[@]}" --port 0 &
# Each thread is one CUDA stream. tilepipe's plan bounds the memory.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" dask cuda worker "${common[@]}" --memory-limit 0 \
  --nthreads $((SLURM_CPUS_PER_TASK / SLURM_GPUS_ON_NODE)) &

# tilepipe plans for the workers that it finds, so wait for all of them.
timeout 300 python - "$file" $((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE)) <<'END'
import sys
from distributed import Client

with Client(scheduler_file=sys.argv[1]) as client:
    client.wait_for_workers(int(sys.argv[2]))
END

tilepipe run "$@" --scheduler "$file" --report "tilepipe-$SLURM_JOB_ID.json"
