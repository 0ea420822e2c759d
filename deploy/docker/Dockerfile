# From the repository's root:  docker build -f deploy/docker/Dockerfile -t telegpu .
# This is the first CUDA 12 image whose cuBLAS is right when GEMMs overlap on Blackwell.
ARG RUNTIME=nvidia/cuda:12.9.2-cudnn-runtime-ubuntu24.04

# CUDA is loaded at run time, so the build needs no toolkit. Its glibc must be no newer than the runtime's.
FROM rust:1.91-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo install --locked --profile dist --path . --root /built

FROM ${RUNTIME}
# The container toolkit would put the base's compatibility driver before an older one of the host's, and most cards
# refuse it. CUDA 12's libraries run on every driver from 525 on without it.
RUN rm -rf /usr/local/cuda*/compat \
    && groupadd --gid 10001 telegpu \
    && useradd --uid 10001 --gid telegpu --no-create-home --shell /usr/sbin/nologin telegpu \
    && install -d -o telegpu -g telegpu -m 0700 /secrets /state \
    && install -d /models
COPY --from=build /built/bin/ /usr/local/bin/
USER 10001:10001

# The base asks for a driver as new as itself, and may lack the folder in which GKE mounts the driver.
ENV NVIDIA_REQUIRE_CUDA="cuda>=12.0" \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/cuda/lib64

# Beyond loopback, the server starts only with users and TLS, or with TELEGPU_INSECURE=true.
ENV TELEGPU_LISTEN=0.0.0.0:7171 \
    TELEGPU_HTTP=0.0.0.0:7172 \
    TELEGPU_MODELS=/models \
    CUDA_CACHE_PATH=/tmp/cuda-cache \
    XDG_CACHE_HOME=/tmp/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 7171 7172
HEALTHCHECK --interval=10s --timeout=6s --start-period=10m CMD ["telegpud", "health"]
ENTRYPOINT ["telegpud"]
