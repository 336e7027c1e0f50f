"""What runs beside the user's code.

Only the standard library and relative imports are allowed here: a child process loads this folder
under a private name, which leaves `optimizer` and `cluster` free for the user's own modules.
"""
