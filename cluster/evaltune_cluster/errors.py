"""What can go wrong with a cluster."""


class ClusterError(Exception):
    """The cluster or the study storage cannot be used. The message is meant for the user."""


class WorkerLostError(Exception):
    """The job's worker died, so the job may or may not have run."""


class NotStartedError(Exception):
    """The job never began, so it can safely go to another worker."""
