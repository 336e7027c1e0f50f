"""The commands that build on runs: init, plan, sweep, calibrate, apply, canary and report."""
