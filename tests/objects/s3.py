"""moto on loopback, with a way to make it misbehave."""

import io
import logging
import threading
import uuid

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from consistency import ObjectStoreSaver
from consistency.storage.objects.bucket import Bucket

KEYS = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}


def refusal(status, code):
    return Response(f"<Error><Code>{code}</Code></Error>", status, mimetype="application/xml")


class S3:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app = create_backend_app("s3")
        # moto checks a condition and writes in two steps, where a real store takes one.
        self._one_at_a_time = threading.Lock()
        # Given each request and a function that serves it. It may return another response.
        self.meddler = None
        self._server = make_server("127.0.0.1", 0, Request.application(self._serve), threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.options = {"endpoint_url": f"http://127.0.0.1:{self._server.port}", **KEYS}
        self.client = Bucket("s3://any", **self.options).client

    def _serve(self, request):
        def serve():
            with self._one_at_a_time:
                return Response.from_app(self._app, request.environ, buffered=True)

        request.environ["wsgi.input"] = io.BytesIO(request.get_data())
        return (self.meddler and self.meddler(request, serve)) or serve()

    def stop(self):
        self._server.shutdown()

    def new_url(self):
        name = uuid.uuid4().hex
        self.client.create_bucket(Bucket=name)
        return f"s3://{name}/threads"

    def saver(self, url, **options):
        return ObjectStoreSaver(url, client=self.client, **options)

    def objects(self, url):
        bucket = Bucket(url, self.client)
        return {key: found[0] for key in bucket.keys("") if (found := bucket.get(key))}

    def overwrite(self, url, key, data):
        bucket = Bucket(url, self.client)
        self.client.put_object(Bucket=bucket.name, Key=bucket.prefix + key, Body=data)
