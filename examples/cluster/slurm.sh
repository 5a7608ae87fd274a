#!/usr/bin/env bash
# sbatch examples/cluster/slurm.sh, from a folder that both nodes can reach, with perstep installed.
# The first node runs Ray and the learners. The second runs a vLLM server on each GPU.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
out=runs/$SLURM_JOB_ID
samplers=()

for gpu in {0..7}; do
  port=$((8000 + gpu))
  samplers+=("\"http://${nodes[1]}:$port/v1\"")
  srun --overlap --nodes=1 --ntasks=1 --nodelist="${nodes[1]}" \
    env CUDA_VISIBLE_DEVICES="$gpu" VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 \
    vllm serve Qwen/Qwen3-8B --host "${nodes[1]}" --port "$port" \
    --logprobs-mode processed_logprobs --enable-lora --max-lora-rank 16 --max-loras 4 &
done
for port in {8000..8007}; do
  curl --silent --fail --retry 180 --retry-delay 5 --retry-all-errors "http://${nodes[1]}:$port/health"
done

# More learners' nodes join with: srun ... ray start --block --address="${nodes[0]}:6379" &
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
RAY_AUTH_TOKEN=$(openssl rand -hex 32)
ray start --head --port=6379 --disable-usage-stats --include-dashboard=false
trap 'ray stop' EXIT

start=(examples/cluster/run.toml)
[ -f "$out/config.toml" ] && start=(--resume) # the job was requeued
perstep train "${start[@]}" --out "$out" --set "compute.sampler=[$(IFS=,; echo "${samplers[*]}")]"
