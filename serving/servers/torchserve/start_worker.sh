#!/bin/sh
# TorchServe starts this in place of Python, to give a worker the variable that the JVM can't be given.
export CUDA_VISIBLE_DEVICES="$TIERSERVE_WORKER_GPUS"
exec "$TIERSERVE_WORKER_PYTHON" "$@"
