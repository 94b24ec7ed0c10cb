#!/usr/bin/env bash
# Builds, checks and times the package on a GPU, offline. docs/cuda.md describes the report.
PYTHONPATH=$(dirname "$0")/..${PYTHONPATH:+:$PYTHONPATH} exec "${PYTHON:-python3}" -m benchmarks.gpu_report "$@"
