# From the repository root:
#   docker build -f docker/Dockerfile -t lossd:cpu .
#   docker build -f docker/Dockerfile -t lossd:cuda --target cuda .

# Any image with Python 3.12 or later, its venv module and glibc. On 3.15, MATLAB v7.3 files cannot be read.
ARG BASE=python:3.14-slim

FROM ${BASE} AS build-cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/lossd
COPY . /src
RUN /opt/lossd/bin/pip install /src

# The CUDA libraries are wheels and the host provides the driver (580 or later), so the base image is the same.
FROM build-cpu AS build-cuda
ARG CUDA=13
RUN /opt/lossd/bin/pip install "/src[cuda${CUDA}]"

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --no-create-home --home-dir /var/cache/lossd lossd \
    && install -d -o lossd -g lossd /var/cache/lossd /run/lossd
# Kernels are compiled for the CPU or GPU that they run on, so the cache is populated at run time.
# Triton and CuPy store their caches under HOME.
ENV PATH=/opt/lossd/bin:$PATH \
    HOME=/var/cache/lossd \
    NUMBA_CACHE_DIR=/var/cache/lossd/numba \
    LOSSD_LISTEN=0.0.0.0:50051
VOLUME /var/cache/lossd
USER 10001:10001
EXPOSE 50051
HEALTHCHECK --interval=30s --timeout=10s --start-period=30s CMD ["lossd", "health"]
ENTRYPOINT ["lossd"]
CMD ["serve"]

FROM runtime AS cuda
COPY --from=build-cuda /opt/lossd /opt/lossd
# Without a GPU, LOSSD_DEVICE=cuda exits with an error. `auto` would fall back to the CPU.
ENV LOSSD_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime AS cpu
COPY --from=build-cpu /opt/lossd /opt/lossd
ENV LOSSD_DEVICE=cpu
