#!/usr/bin/env bash
# Submits a training job from a checkout. The nodes need torch, Ray and the other dependencies, but
# not ray_wds: the job brings the package to every worker.
#
#   ray get-auth-token --generate     # where Ray asks for one; copy it to every machine
#   ray start --head                  # on one machine; job submission needs ray[default]
#   ray start --address HEAD:6379     # on each of the others
#   examples/cluster_job.sh http://HEAD:8265 --num-workers 2 --storage-path /shared/runs \
#       --name first --train-shards 's3://bucket/train-{000..099}.tar'
set -euo pipefail
package=$(cd "$(dirname "$0")/../ray_wds" && pwd)
address=$1
shift

ray job submit --address "$address" \
    --runtime-env-json "{\"py_modules\": [\"$package\"]}" \
    -- python -m ray_wds train "$@"
