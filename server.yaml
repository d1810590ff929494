# Every key is optional, and these are the defaults. docs/reference/settings.md has the rest.
version: 1
data_dir: .agent-reach            # the journal and the checkpoints; relative to this file

registry:
  listen: 127.0.0.1:8700          # also serves the status page
  ttl_sec: 90                     # an instance that is silent for this long is dropped

router:
  listen: 127.0.0.1:8701
  task_timeout_sec: 300           # for a task that sets no timeout_sec of its own
  max_attempts: 3                 # per hop

# With no identities, both services are open to this machine and listen on loopback only.
# To serve other machines, give everyone a token:
#
# agents:
#   - id: support-agent
#     token: ${SUPPORT_TOKEN}     # read from the environment
#     allowed_targets: [tickets]
#   - id: on-call
#     token: ${ON_CALL_TOKEN}
#     roles: [operator]

# Outside systems that agents reach through the gateway. See docs/reference/gateway.md.
#
# targets:
#   - id: tickets
#     base_url: http://127.0.0.1:9000/api
#     secret: ${TICKETS_KEY}      # added by the gateway; agents never see it
#     actions:
#       create: {method: POST, path: /tickets}
#       delete: {method: DELETE, path: "/tickets/{id}", approval_required: true}
