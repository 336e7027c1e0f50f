# The support desk's router.
name: router
model:
  provider: anthropic
  name: claude-haiku-4-5
  temperature: 0.9
  max_tokens: 64
instructions:
  inline: Route the ticket. Rule for billing. Rule for login. Rule for refund. Rule for shipping. Rule for outage. Rule for sales.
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
    seed: 7
    max_cycles: 1
