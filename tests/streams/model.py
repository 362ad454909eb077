"""An OpenAI-compatible server on loopback. It calls `twice`, then says what came back."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert request["stream"]
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        last = request["messages"][-1]
        if last["role"] == "tool":
            self.send({"role": "assistant", "content": "It"})
            self.server.may_finish.wait(30)
            self.send({"content": " is "})
            self.send({"content": last["content"]}, "stop")
        else:
            function = {"name": "twice", "arguments": '{"n":'}
            call = {"index": 0, "id": "call-1", "type": "function", "function": function}
            self.send({"role": "assistant", "tool_calls": [call]})
            rest = {"index": 0, "function": {"arguments": last["content"] + "}"}}
            self.send({"tool_calls": [rest]}, "tool_calls")
        self.wfile.write(b"data: [DONE]\n\n")

    def send(self, delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        chunk = {"id": "c", "object": "chat.completion.chunk", "model": "mock", "choices": [choice]}
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *_):
        pass


class MockModel(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Completions)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        # While it is clear, an answer stops after its first token.
        self.may_finish = threading.Event()
        self.may_finish.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()
