# Adds TensorFerry, one UCX with RDMA and a router to an engine's image. From the root of the repository:
#   docker build -f deploy/Dockerfile -t IMAGE .
# For GB200 add --platform linux/arm64, and for AWS --build-arg EFA_INSTALLER=latest.
# The engine's image must be Debian or Ubuntu with nvcc and Python's headers. For Dynamo, add:
#   --build-arg ENGINE_IMAGE=nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.6.1
# For SGLang, name its image there, and add --build-arg ROUTER=sglang-router==0.3.2.
ARG ENGINE_IMAGE=vllm/vllm-openai:v0.32.0

FROM mambaorg/micromamba:2 AS packages
USER root
# That of the engine's image.
ARG CUDA_MAJOR=13
RUN micromamba create --yes --prefix /opt/ucx --override-channels --channel conda-forge \
      ucx=1.22 "cuda-version=$CUDA_MAJOR" \
 && micromamba create --yes --prefix /opt/build-tools --override-channels --channel conda-forge \
      uv cuda-nvtx-dev "cuda-version=$CUDA_MAJOR"
# A process has one libibverbs, and NCCL loads it first. UCX's drivers do not load beside an older one from the engine's
# image, so these libraries, and no others from the folder, go first on everyone's search path.
RUN mkdir /opt/ucx/verbs && cd /opt/ucx/verbs \
 && ln -s ../lib/libibverbs.so.1 ../lib/libmlx5.so.1 ../lib/libefa.so.1 ../lib/librdmacm.so.1 \
      ../lib/libnl-3.so.200 ../lib/libnl-route-3.so.200 .

FROM ${ENGINE_IMAGE} AS engine
USER root
RUN apt-get update \
 && apt-get install --yes --no-install-recommends libfmt-dev openssl curl \
 && rm -rf /var/lib/apt/lists/*

FROM engine AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ libssl-dev libcurl4-openssl-dev nlohmann-json3-dev liburing-dev \
      libfabric-dev
COPY --from=packages /opt/build-tools /opt/build-tools
COPY . /source
# Without nvcc the build would succeed, with no GPU support. vLLM's image lacks NVTX's headers.
RUN export PATH="$PATH:/usr/local/cuda/bin" && nvcc --version \
 && cp -r /opt/build-tools/targets/*/include/nvtx3 /usr/local/include \
 && /opt/build-tools/bin/uv build --wheel --python "$(command -v python3)" --out-dir /wheels /source

FROM engine
# The version of AWS's installer, whose libfabric has CUDA support. conda-forge's could not register VRAM.
ARG EFA_INSTALLER=
RUN if [ -n "$EFA_INSTALLER" ]; then \
      curl --fail --location "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_INSTALLER.tar.gz" | tar -xz -C /tmp \
   && apt-get update && cd /tmp/aws-efa-installer && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify \
   && rm -rf /tmp/aws-efa-installer /var/lib/apt/lists/*; fi
COPY --from=packages /opt/ucx /opt/ucx
# Dynamo's image leaves HOME to its own user, and there root without capabilities cannot write the engine's caches.
ENV HOME=/root \
    TENSORFERRY_UCX_LIBRARY=/opt/ucx/lib \
    LD_LIBRARY_PATH=/opt/ucx/verbs${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
ARG ROUTER=vllm-router==0.1.17
RUN --mount=from=packages,source=/opt/build-tools,target=/opt/build-tools \
    --mount=from=build,source=/wheels,target=/wheels \
    /opt/build-tools/bin/uv pip install --no-cache --break-system-packages --python "$(command -v python3)" \
      /wheels/*.whl "$ROUTER" \
 && TENSORFERRY_BIND=127.0.0.1 TENSORFERRY_PATHS=ucx tensorferry doctor --require ucx
ENTRYPOINT ["tensorferry", "run", "--"]
CMD ["tensorferry", "doctor"]
