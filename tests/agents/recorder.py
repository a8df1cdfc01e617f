"""A proxy that passes everything on as it comes, and records it."""

import contextlib
import dataclasses
import http.client
import http.server
import json
import threading

HOP_HEADERS = {"connection", "content-length", "transfer-encoding", "date"}


@dataclasses.dataclass
class Exchange:
    path: str
    request: bytes
    status: int
    answer: bytes = b""

    def cache_use(self):
        """The prompt's tokens and how many of them were cached, from a stream of Messages or Responses."""
        events = [json.loads(line[6:]) for line in self.answer.splitlines() if line.startswith(b"data: ")]
        if "response" in events[-1]:
            usage = events[-1]["response"]["usage"]
            return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
        usage = events[-2]["usage"]
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]


@contextlib.contextmanager
def recording(port):
    """Yields the proxy's URL, and the list to which it adds each Exchange once the answer has begun."""
    exchanges = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as daemon:
                daemon.request(self.command, self.path, body or None, dict(self.headers))
                response = daemon.getresponse()
                exchanges.append(exchange := Exchange(self.path, body, response.status))
                self.send_response(response.status)
                for name, value in response.getheaders():
                    if name.lower() not in HOP_HEADERS:
                        self.send_header(name, value)
                self.end_headers()
                while block := response.read1():
                    exchange.answer += block
                    self.wfile.write(block)

        do_GET = do_HEAD = do_POST = forward

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", exchanges
        finally:
            server.shutdown()
