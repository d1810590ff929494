targets:
  - id: openai
    api: openai
    base_url: https://api.openai.com/v1
    secret: ${OPENAI_API_KEY:-none}
  - id: anthropic
    api: anthropic
    base_url: https://api.anthropic.com
    secret: ${ANTHROPIC_API_KEY:-none}
  - id: shop
    base_url: http://127.0.0.1:8900
    actions:
      look_up: {method: GET, path: "/orders/{order}"}
      refund: {method: POST, path: /refunds}
