"""An agent and its scoring, on an actor or in the driver."""
