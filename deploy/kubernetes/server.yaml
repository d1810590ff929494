data_dir: /var/lib/agent-reach
# Each pod has its own data_dir, so for files, set router.files.store to a bucket (docs/reference/files.md).
service_token: ${SERVICE_TOKEN}
registry:
  listen: 0.0.0.0:8700
  peers: ["http://registry-0.registry:8700", "http://registry-1.registry:8700"]
  router_urls: ["http://router:8701"]
router:
  listen: 0.0.0.0:8701
  # Each by its own name: a router follows one registry's changes, so it must stay with that one.
  registry_urls: ["http://registry-0.registry:8700", "http://registry-1.registry:8700"]
  journal: ${JOURNAL}
agents:
  - {id: on-call, token: "${OPERATOR_TOKEN}", roles: [operator]}
  - {id: prometheus, token: "${METRICS_TOKEN}", roles: [agent], may_offer: []}
  # Add your agents and callers here. `agent-reach token ID` prints the lines.
