"""The public functions. Each wires the layers below it together for one job."""
