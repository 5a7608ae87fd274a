"""`python vllm_stand_in.py URL serve MODEL --uds PATH` stands in for the `vllm` command.

The `samplers.Sampler` at the URL, in the test's process, does the sampling. So this process needs
no torch, which would take most of a test's time to import. It prints each request's route.
"""

import argparse
import json
import os
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from urllib.parse import urlsplit


def relay(route, body):
    with closing(HTTPConnection(urlsplit(given.url).netloc)) as connection:
        connection.request("POST", route, body)
        answer = connection.getresponse()
        return answer.status, answer.read()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        routes.append(route := self.path.partition("?")[0])
        os.write(1, f"{route}\n".encode())
        if given.die_after is not None and routes.count("/v1/completions") > given.die_after:
            os.write(1, b"RuntimeError: the engine has died\n")
            os._exit(1)
        status, answer = relay(route, self.rfile.read(int(self.headers["Content-Length"] or 0)))
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Server(ThreadingUnixStreamServer):
    request_queue_size = 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("url", "command", "model", "--uds", "--max-model-len"):
        parser.add_argument(name)
    parser.add_argument("--die-after", type=int, help="so many completions")
    parser.add_argument("--no-adapters", action="store_true")
    given, routes = parser.parse_known_args()[0], []
    relay("/start", json.dumps(vars(given)))
    Server(given.uds, Handler).serve_forever()
