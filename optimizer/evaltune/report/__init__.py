"""Listeners of the event stream, and the files of a run folder."""
