FROM nvidia/cuda:13.0.2-cudnn-runtime-ubuntu24.04

# Triton compiles its launchers at run time, so it needs gcc and the Python headers.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/skewbox/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY docker/requirements-gpu.txt ./
RUN python3 -m venv /opt/skewbox && pip install --requirement requirements-gpu.txt
COPY . .
RUN pip install --no-deps .

RUN useradd --uid 10001 --no-create-home --home-dir /data skewbox && install -d -o skewbox /data
USER 10001
WORKDIR /data
# torch and TensorRT bring their own CUDA libraries, which the base image's must not shadow.
ENV SKEWBOX_HOST=0.0.0.0 SKEWBOX_DATA_DIR=/data NUMBA_CACHE_DIR=/data/numba TRITON_CACHE_DIR=/data/triton \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
EXPOSE 8000
# The first start builds and checks engines before it listens.
HEALTHCHECK --start-period=45m --interval=30s --timeout=10s \
    CMD ["python", "-m", "skewbox.service.api.healthcheck"]
ENTRYPOINT ["skewbox"]
CMD ["serve"]
