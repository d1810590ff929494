data_dir: /var/lib/agent-reach
service_token: ${SERVICE_TOKEN}
registry:
  listen: 0.0.0.0:8700
  peers: ["http://registry-a:8700", "http://registry-b:8700"]
  router_urls: ["http://router-a:8701", "http://router-b:8701"]
router:
  listen: 0.0.0.0:8701
  registry_urls: ["http://registry-a:8700", "http://registry-b:8700"]
  journal: postgresql://reach@postgres:5432/reach  # only the routers get PGPASSWORD
agents:
  - {id: on-call, token: "${OPERATOR_TOKEN}", roles: [operator]}
  - {id: prometheus, token: "${METRICS_TOKEN}", roles: [agent], may_offer: []}
  # Add your agents and callers here. `agent-reach token ID` prints the lines.
