"""A pod's program that answers as a webhook, a converter, an aggregated API and a web server.

Run it as `python dev_server.py HOST PORT`, with a key pair in the variables KEY and CERTIFICATE.
"""

import http.server
import json
import os
import ssl
import sys
from pathlib import Path


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, _ = self.path.partition("?")
        if path == "/apis/toys.example.com/v1":
            toys = {"name": "toys", "kind": "Toy", "namespaced": False, "verbs": ["list"]}
            api = {"apiVersion": "v1", "kind": "APIResourceList", "resources": [toys]}
            self.answer(api | {"groupVersion": "toys.example.com/v1"})
        elif path == "/apis/toys.example.com/v1/toys":
            ball = {"metadata": {"name": "ball"}}
            self.answer({"apiVersion": "toys.example.com/v1", "kind": "ToyList", "items": [ball]})
        elif path == "/hello":
            self.answer({"from": os.environ["HOSTNAME"]})
        else:
            self.send_error(404)

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        if review["kind"] == "ConversionReview":
            change = {"apiVersion": request["desiredAPIVersion"], "converted": True}
            converted = [obj | change for obj in request["objects"]]
            response = {"convertedObjects": converted, "result": {"status": "Success"}}
        else:
            response = {"allowed": False, "status": {"message": "the real server says no"}}
        self.answer(review | {"response": response | {"uid": request["uid"]}})

    def answer(self, obj):
        body = json.dumps(obj).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    pair = Path.home() / "pair.pem"
    pair.write_text(os.environ["KEY"] + os.environ["CERTIFICATE"])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pair)
    server = http.server.ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.serve_forever()
