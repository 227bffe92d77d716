ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE} AS build
ARG DEBIAN_FRONTEND=noninteractive
# The official Python images have their own headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ $([ -d /usr/local/include/python3* ] || echo python3-dev) \
    && pip install --no-cache-dir 'uv>=0.14,<0.15' \
    && uv venv /opt/baton
ENV VIRTUAL_ENV=/opt/baton UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /src

ARG DEVICE=cpu
# Options for uv that say where packages come from, such as --find-links. They replace the choice of torch's index.
ARG UV_ARGS=
COPY pyproject.toml constraints.txt ./
RUN case "$DEVICE" in \
        cpu) options="${UV_ARGS:---torch-backend=cpu}" ;; \
        cuda) options="$UV_ARGS --extra nixl" ;; \
        *) echo "DEVICE must be cpu or cuda, not $DEVICE." >&2; exit 1 ;; \
    esac \
    && uv pip install $options --constraints constraints.txt --requirements pyproject.toml \
        --extra audio --extra kubernetes --extra otel --extra vision

COPY . .
# Baton gets a layer of its own. The install would go on without the kernels, and an image must not.
RUN uv pip install $UV_ARGS --no-deps --prefix /package . \
    && ls /package/lib/*/site-packages/common_engine/kernels/cpu/_native.*.so

FROM ${BASE_IMAGE}
ARG DEBIAN_FRONTEND=noninteractive
ARG DEVICE=cpu
# Triton compiles C when it runs, and NIXL needs the RDMA libraries. tini passes on a SIGTERM that
# comes before Python has a handler, which process 1 would ignore.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
        $([ "$DEVICE" = cpu ] || echo gcc libc6-dev ibverbs-providers librdmacm1) \
        $([ "$DEVICE" = cpu ] || [ -d /usr/local/include/python3* ] || echo python3-dev) \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --no-create-home --home-dir /tmp --shell /usr/sbin/nologin baton
COPY --from=build /opt/baton /opt/baton
COPY --from=build /package /opt/baton
# The build fails unless torch has CUDA, and NIXL is built for the same major version of it.
RUN [ "$DEVICE" = cpu ] || /opt/baton/bin/python -c "import torch; \
from kv_store.connectors.nixl_agent import nixl_package_for_gpu; \
__import__(nixl_package_for_gpu(torch.version.cuda))"
# All that is written goes below /tmp, so the root can be read-only.
# GKE mounts the driver in /usr/local/nvidia, and both the loader and Triton look for it on LD_LIBRARY_PATH. On EKS and
# plain hosts, NVIDIA's container toolkit adds it to the system's libraries. Do not set NVIDIA_VISIBLE_DEVICES or
# CUDA_VERSION, or the toolkit gives every GPU to a pod that asked for none.
ENV PATH=/opt/baton/bin:$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    IMAGE_DEVICE=$DEVICE HOME=/tmp USER=baton XDG_CACHE_HOME=/tmp/cache TRITON_CACHE_DIR=/tmp/cache/triton \
    PYTHONUNBUFFERED=1 BATON_HOST=::
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["tini", "--", "baton"]
CMD ["up"]
