"""Stands in for a process that the fork server runs: `fork_client.py ADDRESS ANNOUNCEMENT ARGUMENT...`.

It hands over its standard streams, environment and folder, and ends as the fork does. If it is killed, so is the
fork. The fork's process id goes to the file descriptor ANNOUNCEMENT, unless that is `-`.
"""

import marshal
import os
import signal
import socket
import sys

address, announcement, *arguments = sys.argv[1:]
link = socket.socket(socket.AF_UNIX)
link.connect(address)
socket.send_fds(link, [b"."], [0, 1, 2])
link.sendall(marshal.dumps((arguments, dict(os.environ), os.getcwd())))
replies = link.makefile()
pid = int(replies.readline())
signal.signal(signal.SIGINT, lambda number, _: os.killpg(pid, number))
if announcement != "-":
    os.write(int(announcement), b"%d\n" % pid)
status = int(replies.readline())
if status < 0:
    if status != -signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
os._exit(status)
