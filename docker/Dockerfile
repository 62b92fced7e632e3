# Corral for the CPU: docker build -f docker/Dockerfile -t corral:cpu .
ARG DEBIAN_VERSION=12.11

# Only this line of the lock reaches the compile, so other updates keep its cached layer.
FROM debian:${DEBIAN_VERSION}-slim AS pin
COPY requirements.lock /
RUN grep '^llama-cpp-python==' /requirements.lock > /pin.txt

FROM debian:${DEBIAN_VERSION}-slim AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY --from=pin /pin.txt requirements.lock
COPY scripts/__init__.py scripts/cuda.py scripts/machine.py scripts/native.py \
    scripts/prerequisites.py scripts/toolchain.py scripts/wheel.py \
    scripts/contained.cmake scripts/lean.cmake scripts/
RUN python3 -m scripts.wheel

COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY app app/
RUN python3 -m venv /opt/corral \
    && /opt/corral/bin/pip install --no-cache-dir --constraint requirements.lock dist/*.whl '.[otel]'

FROM debian:${DEBIAN_VERSION}-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-log-init --create-home --home-dir /data corral
COPY --from=build /opt/corral /opt/corral
ENV PATH=/opt/corral/bin:$PATH \
    XDG_CACHE_HOME=/data \
    XDG_STATE_HOME=/data/state \
    CORRAL_HOST=0.0.0.0 \
    CORRAL_PORT=8000
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
# The first start may download models.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m \
    CMD ["sh", "-c", "curl -fsS --noproxy '*' http://127.0.0.1:$CORRAL_PORT/ready"]
ENTRYPOINT ["corral"]
CMD ["serve"]
