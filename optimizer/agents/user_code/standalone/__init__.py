"""What runs beside the user's code.

Nothing here imports `optimizer` by name: a child process loads this folder under a private name, which
leaves `optimizer` and `cluster` free for the user's own modules. To start fast, it imports no library up front.
"""
