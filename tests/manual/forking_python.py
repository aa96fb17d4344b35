"""A `python` that has TensorFlow imported already, because the manual starts some thirty.

    forking_python.py serve SOCKET       imports TensorFlow, and forks for each request
    forking_python.py ask SOCKET ARGS    stands in for `python ARGS`

A fork has not imported tfra_compat, so a plain script runs on stock TensorFlow. `tfra-compat run`
applies its settings in the fork instead of starting another Python. tests/cli has the real start.
"""

import atexit
import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback

_STREAMS = [0, 1, 2]


def ask(path, arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        socket.send_fds(connection, [b" "], _STREAMS)
        request = [arguments, os.getcwd(), dict(os.environ)]
        connection.sendall(json.dumps(request).encode() + b"\n")
        sys.exit((connection.recv(1) or b"\xff")[0])


def serve(path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        print("listening", flush=True)
        import tensorflow.compat.v1 as tf

        assert tf.estimator.Estimator and tf.keras.Model  # These are imported on first use.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    try:
                        _answer(connection)
                    finally:
                        os._exit(0)


def _answer(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for given, own in zip(socket.recv_fds(connection, 1, len(_STREAMS))[1], _STREAMS):
        os.dup2(given, own)
    arguments, folder, environment = json.loads(connection.makefile().readline())
    os.chdir(folder)
    os.environ.update(environment)
    # To kill the process that asked is to kill this one.
    threading.Thread(target=lambda: connection.recv(1) or os._exit(1), daemon=True).start()
    code = _exit_code(arguments)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    connection.sendall(bytes([code]))


def _exit_code(arguments):
    try:
        if arguments[:2] == ["-m", "tfra_compat"]:
            from tfra_compat.cli import launcher

            launcher.become_python = _launch
        _run(arguments)
    except SystemExit as request:
        return request.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _launch(arguments, settings):
    settings.from_json(settings.to_json()).apply()
    _run(arguments[1:] if arguments[0] == "--" else arguments)
    sys.exit()


def _run(arguments):
    sys.path[0] = os.getcwd()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


if __name__ == "__main__":
    role, path, *arguments = sys.argv[1:]
    serve(path) if role == "serve" else ask(path, arguments)
