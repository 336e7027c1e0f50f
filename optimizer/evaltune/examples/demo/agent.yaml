# A first draft of a ticket router for an IT help desk. It runs on this machine's CPU and needs no key.
name: ticket-router

model:
  provider: local
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  temperature: 1.0
  max_tokens: 16

instructions:
  inline: >-
    Classify the help desk ticket as one of these queues: printer, network, password, email, laptop, phone.
    Reply with the queue only.

# Holds every answer to one of these labels.
response_format:
  type: string
  enum: [printer, network, password, email, laptop, phone]

# 240 tickets, model-written and model-labelled.
test_cases_file: cases.jsonl

evaluations:
  metrics:
    - {type: standard, metric: equality}
  optimizer:
    loss: {equality: 1.0}
    axes:
      numeric:
        - {path: model.temperature, type: float, range: [0.0, 1.0], step: 0.25}
      textual:
        - {path: instructions.inline, max_chars: 600}
      demos: {max: 18}
    # Tight limits, so that the whole run takes a few minutes on two cores.
    max_cycles: 1
    numeric_phase: {max_trials: 4, patience: 4}
    textual_phase: {max_trials: 2, patience: 2}
    seed: 7
    budget: {max_calls: 600}
