FROM python:3.12.11-slim-bookworm

# rasterio's wheel needs libexpat, which the slim image leaves out.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/skewbox/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY docker/requirements-cpu.txt ./
RUN python3 -m venv /opt/skewbox && pip install --requirement requirements-cpu.txt
COPY . .
RUN pip install --no-deps .

RUN useradd --uid 10001 --no-create-home --home-dir /data skewbox && install -d -o skewbox /data
USER 10001
WORKDIR /data
ENV SKEWBOX_HOST=0.0.0.0 SKEWBOX_DATA_DIR=/data NUMBA_CACHE_DIR=/data/numba
EXPOSE 8000
HEALTHCHECK --start-period=2m --interval=30s --timeout=10s \
    CMD ["python", "-m", "skewbox.service.api.healthcheck"]
ENTRYPOINT ["skewbox"]
CMD ["serve"]
