"""Checks of deploy/ that need no container engine and no Kubernetes cluster."""
