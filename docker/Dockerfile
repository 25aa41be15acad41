# The runtime on an x86-64 CPU. In the source directory: docker build -f docker/Dockerfile -t berryscope .
FROM python:3.14-slim

ARG EXTRAS=field
RUN --mount=type=bind,target=/src \
    python3 -m venv /opt/berryscope \
    && /opt/berryscope/bin/pip install --no-cache-dir "/src[${EXTRAS}]"

RUN useradd --uid 10001 --groups video --create-home --home-dir /var/lib/berryscope berryscope
USER 10001
ENV BERRYSCOPE_HOME=/var/lib/berryscope PATH=/opt/berryscope/bin:$PATH
VOLUME /var/lib/berryscope
WORKDIR /var/lib/berryscope
ENTRYPOINT ["berryscope"]
CMD ["--help"]
