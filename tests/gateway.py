"""A reverse proxy on loopback, which lets a test fail some of a real server's requests."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests


@contextmanager
def run_proxy(upstream_url, get_error_status):
    """Yield the proxy's URL. `get_error_status(path)` returns an HTTP error status, or None to forward the request."""

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = get_error_status(self.path), b"<html>Error</html>"
            if not status:
                headers = {"Content-Type": self.headers.get("Content-Type")}
                response = requests.request(self.command, upstream_url + self.path, data=body, headers=headers)
                status, content = response.status_code, response.content
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward_request

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


class Outage:
    """Fail requests with status 503 from the upload of model.json, for `requests` requests or until `end`."""

    def __init__(self, requests=float("inf")):
        self.remaining_requests, self.has_started = requests, False

    def __call__(self, path):
        self.has_started |= path.endswith("/model.json")
        if self.has_started and self.remaining_requests > 0:
            self.remaining_requests -= 1
            return 503
        return None

    def end(self):
        self.remaining_requests = 0
