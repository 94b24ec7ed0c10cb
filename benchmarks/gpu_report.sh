#!/usr/bin/env bash
# Builds, tests and measures the package on a GPU, offline. docs/cuda.md describes the stages.
# shellcheck disable=SC2317,SC2329  # the stages are called by name
set -uo pipefail

all_stages=(build check tests sanitize ceilings crossover bfloat16 float32 small gaussians compare)
python=${PYTHON:-python3}
device=${DEVICE:-cuda}
stage_seconds=${STAGE_SECONDS:-450}

stage_build() {
  step card nvidia-smi
  step nvcc nvcc --version
  step compile "$python" setup.py -q build_ext --inplace
  step versions "$python" -m kan_kernels
  for peer in inkan pykan; do
    "$python" -c "import importlib.metadata as m; m.version('$peer')" 2>/dev/null ||
      note "skipped  peer $peer: it is not installed"
  done
}

stage_check() {
  step cuda "$python" -m kan_kernels check --backend cuda
  # The largest tensors take most of a card, so those tests do not run side by side.
  step_pytest gpu-tests tests/test_gpu.py -k "not two_to_the_31"
  step_pytest large-tensors tests/test_gpu.py -k two_to_the_31 -n 0
  step triton "$python" -m kan_kernels check --backend triton
}

stage_tests() {
  for backend in cuda triton; do
    step_pytest "$backend" tests/test_{edges,basis,gaussian,edge_sums,rbf}.py tests/drop_in \
      tests/triton_backend/test_kernels.py -k "$backend"
  done
}

stage_sanitize() {
  # Leaving torch's and cuBLAS's kernels out, rather than naming ours, cannot miss one of ours.
  local others=kns=_ZN2at,kns=cublas,kns=cutlass,kns=gemm,kns=gemv,kns=nvjet
  for backend in cuda triton; do
    for tool in memcheck racecheck; do
      # torch's allocator would hide an overrun inside one of its large blocks.
      step "$backend-$tool" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
        compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
        --print-limit 20 --kernel-name-exclude "$others" \
        "$python" -m kan_kernels check --backend "$backend"
    done
  done
}

stage_ceilings() {
  benchmark rates ceilings --size "$(full_or_tiny 8192 64)"
}

stage_crossover() {
  local rehearsal=()
  [ "$device" = cpu ] && rehearsal=(--backends reference cpu --shape "64,3,4,5")
  for dtype in bfloat16 float32; do
    benchmark "$dtype" crossover --dtype "$dtype" "${rehearsal[@]}"
  done
}

# The widest layers get smaller batches, or the peers' dense bases would not fit in 80 GB.
stage_bfloat16() {
  layers spline bfloat16 65536,64,64,5 65536,256,256,5 65536,64,64,100 16384,1024,1024,5 \
    65536,128,128,5 65536,512,512,5 4096,4096,4096,5
}

stage_float32() {
  layers spline float32 65536,64,64,5 65536,256,256,5 65536,64,64,100 16384,1024,1024,5
}

stage_small() {
  layers spline float64 1000,2,5,5 1000,5,1,5
  layers spline float32 1024,16,16,5
  graphs=yes layers spline float64 1000,2,5,5
  graphs=yes layers spline float32 1024,16,16,5
}

stage_gaussians() {
  layers fastkan bfloat16 65536,64,64,8 65536,256,256,8
  layers rbf float32 65536,4,256 65536,16,256 65536,64,256
  layers fastkan float32 65536,64,64,8 65536,64,64,32
}

stage_compare() {
  local width batch
  width=$(full_or_tiny 256 4) batch=$(full_or_tiny 4096 32)
  benchmark narrow compare --seconds "$(full_or_tiny 1 0.02)"
  benchmark wide compare --seconds "$(full_or_tiny 1 0.02)" --dtype bfloat16 \
    --width "$width" "$width" --batch "$batch"
}

# layers SUITE DTYPE SHAPE...: a step per shape, so that a failure loses only that one.
layers() {
  local suite=$1 dtype=$2 shape
  for shape in "${@:3}"; do
    benchmark "$suite-$dtype-${shape//,/x}${graphs:+-graphs}" layers --suite "$suite" \
      --dtype "$dtype" --shape "$(full_or_tiny "$shape" "$(sed -E 's/[0-9]+/6/g' <<<"$shape")")" \
      ${graphs:+--graphs}
  done
}

# benchmark NAME MODULE ARGUMENT...
benchmark() {
  step "$1" "$python" -m "benchmarks.$2" --device "$device" --output "$results/$stage/$1" "${@:3}"
}

# step_pytest NAME ARGUMENT...: side by side, since most of the time goes to compiling Triton.
step_pytest() {
  step "$1" env OMP_NUM_THREADS=1 "$python" -m pytest -q --tb=short -n auto --maxprocesses 12 "${@:2}"
}

full_or_tiny() {
  if [ "$device" = cpu ]; then echo "$2"; else echo "$1"; fi
}

# step NAME COMMAND...: runs within what is left of the stage's time, and records how it went.
step() {
  local name=$stage/$1 start=$SECONDS status=124
  if ((start < deadline)); then
    printf '\n==== %s: %s\n' "$name" "${*:2}" | tee -a "$log"
    timeout --kill-after 10 $((deadline - start)) "${@:2}" > >(tee -a "$log") 2>&1 &
    running=$!
    wait "$running"
    status=$?
  fi
  case $status in
    0) note "passed   $name in $((SECONDS - start)) s" ;;
    124) note "FAILED   $name: the stage ran out of time" ;;
    *) note "FAILED   $name with status $status after $((SECONDS - start)) s" ;;
  esac
  tar -czf "$archive" -C "$results" . || status=1
  ((status == 0)) || failed=1
}

note() {
  notes+=("$1")
  echo "$1" | tee -a "$log" "$folder/summary.txt"
}

usage() {
  echo "usage: $0 FOLDER [STAGE...]" >&2
  echo "stages: ${all_stages[*]}" >&2
  exit 2
}

[[ $# -ge 1 && $1 != -* ]] || usage
stages=("${@:2}")
((${#stages[@]})) || stages=("${all_stages[@]}")
for stage in "${stages[@]}"; do
  declare -F "stage_$stage" >/dev/null || { echo "there is no stage named '$stage'" >&2 && usage; }
done

mkdir -p "$1" && folder=$(realpath "$1") && results=$(mktemp -d) || exit 2
trap 'rm -rf "$results"' EXIT
trap 'kill "${running:-}" 2>/dev/null; exit 130' INT TERM
log=$folder/report.log archive=$folder/results.tar.gz notes=() failed=0 graphs=
[ ! -e "$archive" ] || tar -xzf "$archive" -C "$results" || exit 2
cd "$(dirname "$0")/.." || exit 2
export PYTHONUNBUFFERED=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} TQDM_DISABLE=1

for stage in "${stages[@]}"; do
  deadline=$((SECONDS + stage_seconds))
  "stage_$stage"
done
printf '%s\n' "" "==== Summary" "${notes[@]}"
exit "$failed"
