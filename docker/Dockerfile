# Three images. From the repository's root:
#   docker build -f docker/Dockerfile --target server    -t fedcams-server .
#   docker build -f docker/Dockerfile --target node-cpu  -t fedcams-node:cpu .
#   docker build -f docker/Dockerfile --target node-cuda -t fedcams-node:cuda .
# --build-arg LOCK=requirements/extras.txt adds Hugging Face, MLflow and TensorBoard.
# Podman needs `build --format docker`, or it omits the health checks.

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/fedcams/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1 \
    FEDCAMS_IMAGE=1
# Any user may write /state, so that a container can run as the owner of its kit.
RUN useradd --uid 1000 --user-group --no-create-home --home-dir /state fedcams \
    && install -d -m 1777 /state \
    && install -d /kit /files \
    && python -m venv /opt/fedcams

FROM base AS locked
ARG LOCK=requirements/base.txt
COPY $LOCK /opt/fedcams/lock.txt
# Only simulations use Ray.
RUN grep -Ev '^(torch|torchvision|triton|ray|nvidia-[^=]*|cuda-[^=]*)==' /opt/fedcams/lock.txt > /tmp/part.txt \
    && pip install --no-deps --requirement /tmp/part.txt

FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

# With TORCH_INDEX empty, pip's own index is used. PyPI's torch adds 5 GB of CUDA libraries.
FROM locked AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install ${TORCH_INDEX:+--index-url $TORCH_INDEX} --constraint /opt/fedcams/lock.txt torch torchvision
COPY --from=wheel /wheels /source/docker/check_image.sh /opt/fedcams/build/
RUN pip install --no-deps /opt/fedcams/build/*.whl && bash /opt/fedcams/build/check_image.sh

# The host needs only the driver and the container toolkit.
FROM locked AS cuda
ARG TORCH_INDEX=
RUN pip install ${TORCH_INDEX:+--index-url $TORCH_INDEX} --constraint /opt/fedcams/lock.txt torch torchvision
COPY --from=wheel /wheels /source/docker/check_image.sh /opt/fedcams/build/
RUN pip install --no-deps /opt/fedcams/build/*.whl && bash /opt/fedcams/build/check_image.sh
RUN python -c "import torch; assert torch.version.cuda, 'TORCH_INDEX has a PyTorch without CUDA'"

FROM cpu AS server
ENV HOME=/state USER=fedcams
USER 1000:1000
WORKDIR /files
VOLUME /state
EXPOSE 9092
HEALTHCHECK --start-period=2m CMD ["python", "-c", "import socket; socket.create_connection(('127.0.0.1', 9092), 5)"]
ENTRYPOINT ["fedcams", "server", "/kit", "--state", "/state", "--listen", "0.0.0.0:9092"]

# A node touches /state/alive whenever the server acknowledges its heartbeat.
FROM cpu AS node-cpu
ENV HOME=/state USER=fedcams
USER 1000:1000
WORKDIR /files
VOLUME /state
HEALTHCHECK --start-period=2m CMD ["sh", "-c", "test -n \"$(find /state/alive -mmin -1)\""]
ENTRYPOINT ["fedcams", "node", "/kit", "--state", "/state"]

FROM cuda AS node-cuda
# PyTorch's Triton kernels for eager operators need a C compiler, which this image lacks.
ENV HOME=/state USER=fedcams NVIDIA_DRIVER_CAPABILITIES=compute,utility TORCH_DISABLE_NATIVE_JIT=1
USER 1000:1000
WORKDIR /files
VOLUME /state
HEALTHCHECK --start-period=2m CMD ["sh", "-c", "test -n \"$(find /state/alive -mmin -1)\""]
# With device=cuda, a container that was given no GPU stops and says so.
ENTRYPOINT ["fedcams", "node", "/kit", "--state", "/state", "device=cuda"]
