# The support desk's router.
name: router
model:
  provider: anthropic
  name: claude-haiku-4-5
  endpoint: http://127.0.0.77:47123
  api_key: ${ROUTER_KEY}
  temperature: 0.9
  max_tokens: 64
instructions:
  inline: Route the ticket. Rule for billing. Rule for login.
test_cases_file: cases.jsonl
evaluations:
  metrics:
  - type: standard
    metric: equality
  optimizer:
    axes:
      textual:
      - path: instructions.inline
        max_chars: 2000
      numeric:
      - path: model.temperature
        type: float
        range:
        - 0.0
        - 1.0
    seed: 7
execution:
  parallel_test_cases: 4
