# Redis and Prometheus, for a test cluster that can pull no image.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN apt-get update && apt-get install --yes --no-install-recommends redis-tools \
    && ln -s redis-check-rdb /usr/bin/redis-server
COPY prometheus /usr/local/bin/
