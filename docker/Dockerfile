# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t oncontour:cpu .
#   docker build -f docker/Dockerfile --target gpu -t oncontour:gpu .
FROM python:3.14-slim-trixie AS base
COPY . /source
# The image has no compiler, so every dependency must come as a wheel.
RUN pip install --no-cache-dir --only-binary :all: /source \
    && useradd --uid 10001 --create-home oncontour \
    && install -d -o oncontour -m 700 /data \
    && install -d -o oncontour /secrets/oncontour /secrets/postgres /secrets/redis
ENV ONCONTOUR_DATA_DIR=/data
ENTRYPOINT ["oncontour"]

FROM base AS gpu
# CUDA and cuDNN come as wheels, so the host needs only driver 580 or later and the container toolkit.
RUN pip install --no-cache-dir --only-binary :all: "/source[gpu]"
ENV ONCONTOUR_RUNTIME__ENGINE=onnxruntime ONCONTOUR_RUNTIME__DEVICE=cuda
USER 10001
CMD ["worker"]

FROM base AS cpu
USER 10001
EXPOSE 8000 11112
CMD ["serve"]
