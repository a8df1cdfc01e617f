"""A small HTTP server on the loopback address, for testing the commands that are clients."""

import contextlib
import http.server
import threading


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, status, body=b"", headers=None):
        """Content-Length is the body's unless given; None leaves it out."""
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def dispatch(self):
        with contextlib.suppress(ConnectionError):
            self.server.respond(self)

    do_GET = do_HEAD = do_POST = dispatch

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve(respond):
    """Calls `respond(handler)` on a thread for each request. Yields the server's URL."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.respond = respond
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
