FROM nvcr.io/nvidia/tritonserver:26.07-py3

# `core` leaves out torch and numba, for a Weir that only runs in front of vLLM.
ARG EXTRA=cuda

# The Triton language compiles a small C module for each kernel that it launches.
RUN if [ "$EXTRA" != core ]; then \
    apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -r /var/lib/apt/lists; fi

COPY . /tmp/weir
# Triton's Python backend needs numpy 1. /models is the repository of configs and adapters in the wheel.
RUN pip install --no-cache-dir --constraint /tmp/weir/constraints.txt "/tmp/weir[$EXTRA,otel]" "numpy<2" \
    && rm -r /tmp/weir \
    && ln -s "$(python3 -c 'import weir; print(weir.__path__[0])')/model_repository" /models

# Weights and compiled kernels go here, so one volume keeps them all.
ENV HF_HOME=/cache/huggingface NUMBA_CACHE_DIR=/cache/numba TRITON_CACHE_DIR=/cache/kernels
# With an arena for each thread, the decoder holds more freed memory.
ENV MALLOC_ARENA_MAX=2

EXPOSE 8000 8001 8002 9000
CMD ["tritonserver", "--model-repository=/models", "--disable-auto-complete-config", "--exit-timeout-secs=3"]
