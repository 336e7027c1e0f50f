# A starting project. Put your key in .env (see .env.example), then:
#
#   evaltune plan agent.yaml    checks this file and estimates the cost; spends nothing
#   evaltune eval agent.yaml    scores the agent as it stands
#   evaltune run agent.yaml     searches for a better one; never changes this file
name: support-router

model:
  provider: anthropic
  name: claude-haiku-4-5
  api_key: ${ANTHROPIC_API_KEY}
  temperature: 0.7
  max_tokens: 64

# Your system prompt. For a long one, write `file: prompt.md` instead.
instructions:
  inline: Route this support ticket for our appointment-booking software to the right team.

# Holds every answer to one of these labels. Remove it if your agent answers in free text.
response_format:
  type: string
  enum: [billing, technical, account, sales]

# 280 model-written, model-labelled tickets. Some follow house rules that the prompt does not state, such as
# "cancellations go to sales". Replace them with your own cases; aim for 150 or more.
test_cases_file: cases.csv

evaluations:
  # How an answer is scored against the case's ground_truth.
  metrics:
    - {type: standard, metric: equality}

  optimizer:
    # What to improve: a weight for each metric.
    loss: {equality: 1.0}

    # What the search may change. Everything else stays as you wrote it.
    axes:
      numeric:
        - {path: model.temperature, type: float, range: [0.0, 1.0]}
      textual:
        - {path: instructions.inline, max_chars: 2000}
      demos: {max: 4} # few-shot examples, chosen from the train cases

    # The model that reads the failures and rewrites the instructions is the agent's own by default.
    # A stronger one costs more for each rewrite:
    # proposer: {provider: anthropic, name: claude-sonnet-5-6}

    # The run stops before it would pass either cap.
    budget: {max_usd: 1.00, max_calls: 1500}
