"""Records the model calls of the user's own program.

On a worker, `Proxy` takes a call from the program, and the `Recording` of that case puts the candidate's settings in
and asks the driver. There `NestedCalls` hands it to the gateway like any other. If it must be sent, it comes back to
the worker as a payload of `RecordedApi`, whose connection adds the program's own headers. Those never leave the worker.
"""
