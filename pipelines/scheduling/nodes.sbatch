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

# Whoever gets into a cluster can run code in it, so it has a key that only you can read, and no HTTP routes.
private=$(mktemp -d "$PWD/scheduler-$SLURM_JOB_ID.XXXXXX")
trap 'kill $(jobs -p) || true; wait; rm -rf "$private"' EXIT
openssl req -x509 -newkey ed25519 -nodes -days 365 -subj /CN=dask -keyout "$private/key.pem" -out "$private/key.pem"
export DASK_DISTRIBUTED__COMM__TLS__{CA_FILE,{SCHEDULER,WORKER,CLIENT}__{CERT,KEY}}="$private/key.pem"
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True DASK_DISTRIBUTED__{SCHEDULER,WORKER}__HTTP__ROUTES='[]'

file=$private/scheduler.json
common=(--scheduler-file "$file" --interface "$1" --no-dashboard --dashboard-address 127.0.0.1:0)
shift

dask scheduler "${common[@]}" --port 0 &
# Each thread is one CUDA stream. tilepipe's plan bounds the memory.
srun --export=ALL --cpus-per-task "$SLURM_CPUS_PER_TASK" dask cuda worker "${common[@]}" --memory-limit 0 \
  --nthreads $((SLURM_CPUS_PER_TASK / SLURM_GPUS_ON_NODE)) &

# tilepipe plans for the workers that it finds, so wait for all of them.
timeout 300 python - "$file" $((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE)) <<'END'
import sys
from distributed import Client

with Client(scheduler_file=sys.argv[1]) as client:
    client.wait_for_workers(int(sys.argv[2]))
END

tilepipe run "$@" --scheduler "$file" --report "tilepipe-$SLURM_JOB_ID.json"
