# One image for the head and the workers. From the repository's root:
#   docker build -f deploy/Dockerfile -t evaltune .
FROM python:3.12-slim AS build
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim
ARG EXTRAS=bedrock,google,mcp,parquet,postgres,s3,text
# All nodes of a cluster need the same Ray. Keep rayVersion in kuberay/rayjob.yaml equal to it.
ARG RAY=2.61.0
# KubeRay's health probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/evaltune-*.whl)[${EXTRAS}]" "ray==${RAY}"

# Without this file and these settings, Ray asks cloud metadata addresses and reports to its makers.
RUN useradd --uid 1000 --create-home evaltune \
    && echo '{}' > /home/evaltune/ray_bootstrap_config.yaml \
    && install -d -o evaltune -g evaltune /project /results
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9

# `ray job stop` kills a job after 3 s. This leaves time for a call of execution.llm_timeout (120 s) to be kept.
ENV RAY_JOB_STOP_WAIT_TIME_S=150
COPY --chmod=755 deploy/drain.py /usr/local/bin/evaltune-drain
COPY --chmod=755 deploy/evaltune-job /usr/local/bin/evaltune-job

USER 1000:1000
WORKDIR /project
CMD ["evaltune", "--help"]
