# Every Keelrack service and command. From the top of the checkout:
#   docker build -f deploy/Dockerfile -t keelrack .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY src src
COPY core core
COPY events events
COPY replay replay
COPY workers workers
RUN python -m venv /opt/keelrack && /opt/keelrack/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM ${BASE}
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/keelrack keelrack
COPY --from=build /opt/keelrack /opt/keelrack
ENV PATH=/opt/keelrack/bin:$PATH
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/keelrack
ENTRYPOINT ["keelrack"]
CMD ["--help"]
