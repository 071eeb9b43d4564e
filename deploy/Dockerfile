# From the repository's root: docker build -f deploy/Dockerfile -t octavo .
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY LICENSE /source/LICENSE
COPY packages /source/packages
RUN pip wheel --no-deps --wheel-dir /wheels /source/packages/*

FROM python:3.12-slim
# For CUDA, build with --build-arg TORCH_INDEX=https://pypi.org/simple
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# Triton builds its launchers with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl && useradd --create-home --uid 1000 octavo
USER 1000
EXPOSE 8000
ENTRYPOINT ["octavo"]
