# From the top of the repository: docker build -f deploy/Dockerfile -t agent-reach .
FROM python:3.11-slim AS build
ARG EXTRAS=postgres,redis,otel,mcp,a2a
COPY . /src
RUN python -m venv /opt/agent-reach \
 && /opt/agent-reach/bin/pip install --no-cache-dir "/src[${EXTRAS}]"

FROM python:3.11-slim
# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/agent-reach agent-reach \
 && install -d -o 10001 -g 10001 -m 700 /var/lib/agent-reach
COPY --from=build /opt/agent-reach /opt/agent-reach
ENV PATH=/opt/agent-reach/bin:$PATH
USER 10001:10001
WORKDIR /var/lib/agent-reach
EXPOSE 8700 8701
ENTRYPOINT ["agent-reach"]
CMD ["serve", "--config", "/etc/agent-reach/server.yaml"]
