"""A stand-in for nvidia-cuda-mps-control, with the commands that NVIDIA's manual gives it.

How a real client reaches the daemon is private to the driver. Here a process becomes one through `BECOME_CLIENT`.
"""

import json
import os
import socket
import sys
from pathlib import Path

SERVER_PID = 4242
#: For a shell.
BECOME_CLIENT = 'touch "$CUDA_MPS_PIPE_DIRECTORY/client-$$"'


def become_client():
    Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"], f"client-{os.getpid()}").touch()


class FakeMps:
    """`variables` put it on the PATH, and keep a process away from any daemon that the machine runs."""

    def __init__(self, folder):
        folder.mkdir()
        self._journal = folder / "journal"
        self._journal.touch()
        control = folder / "nvidia-cuda-mps-control"
        control.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "{__file__}" "{self._journal}" "$@"\n')
        control.chmod(0o755)
        self.variables = {"PATH": f"{folder}:{os.environ['PATH']}", "CUDA_MPS_PIPE_DIRECTORY": str(folder / "none")}

    def events(self, name):
        return [event for event in map(json.loads, self._journal.read_text().splitlines()) if event["name"] == name]

    def terminated(self):
        """The clients whose work was ended while they still lived."""
        return {event["pid"] for event in self.events("terminate_client")}


def _is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def _serve(journal, pipes):
    def note(name, **facts):
        with open(journal, "a") as file:
            file.write(json.dumps({"name": name, **facts}) + "\n")

    if failure := os.environ.get("FAKE_MPS_FAILURE"):
        sys.exit(failure)
    logs = os.environ.get("CUDA_MPS_LOG_DIRECTORY")
    note("start", pid=os.getpid(), pipes=str(pipes), logs=logs, gpus=os.environ.get("CUDA_VISIBLE_DEVICES"))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(pipes / "control"))
        listener.listen()
        while True:
            with listener.accept()[0] as connection:
                clients = [pid for path in pipes.glob("client-*") if _is_alive(pid := int(path.name[7:]))]
                match connection.recv(1000).decode().split():
                    case ["get_server_list"]:
                        answer = [SERVER_PID] if clients else []
                    case ["get_client_list", server] if int(server) == SERVER_PID:
                        answer = clients
                    case ["terminate_client", server, client] if int(server) == SERVER_PID and int(client) in clients:
                        (pipes / f"client-{client}").unlink()
                        note("terminate_client", pid=int(client))
                        answer = [0]
                    case ["quit"]:
                        note("quit", clients=clients)
                        (pipes / "control").unlink()
                        return
                    case _:
                        answer = ["Invalid command"]
                connection.sendall("".join(f"{line}\n" for line in answer).encode())


def _ask(pipes):
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(str(pipes / "control"))
        except OSError:
            sys.exit("Cannot find MPS control daemon process")
        connection.sendall(sys.stdin.readline().encode())
        print(connection.makefile().read(), end="")


if __name__ == "__main__":
    _pipes = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
    _serve(sys.argv[1], _pipes) if sys.argv[2:] == ["-f"] else _ask(_pipes)
