"""Simulated agents whose true quality is known, so that a gain can be checked and not just measured."""
