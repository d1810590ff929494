data_dir: /var/lib/agent-reach
service_token: ${SERVICE_TOKEN}
# To serve other machines, listen on their network, and add `tls` or a proxy.
registry:
  listen: 127.0.0.1:8700
router:
  listen: 127.0.0.1:8701
agents:
  - {id: on-call, token: "${OPERATOR_TOKEN}", roles: [operator]}
  - {id: prometheus, token: "${METRICS_TOKEN}", roles: [agent], may_offer: []}
  # Add your agents and callers here. `agent-reach token ID` prints the lines.
