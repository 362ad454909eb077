"""An API client with a key of its own, made without starting a command."""

import secrets

import httpx
from langgraph_sdk.client import SyncLangGraphClient

from portal.access.keys import digest_of
from tests.support.cluster import NO_CERTIFICATES

NEW_KEY = """
WITH client AS (
    INSERT INTO consistency_client (name) VALUES (%s)
    ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING id
)
INSERT INTO portal_apikey (client_id, name, prefix, digest, scopes)
SELECT id, '', %s, %s, %s FROM client RETURNING id
"""


class User(SyncLangGraphClient):
    def __init__(self, cluster, name, scopes=("read", "run", "answer", "steer"), url=None):
        self.cluster, self.name, self.key = cluster, name, f"ilk_{secrets.token_urlsafe(32)}"
        (row,) = cluster.sql(NEW_KEY, name, self.key[:12], digest_of(self.key), list(scopes))
        self.key_id = row.id
        self.raw = httpx.Client(
            base_url=url or cluster.url,
            headers={"x-api-key": self.key},
            timeout=60,
            verify=NO_CERTIFICATES,
        )
        super().__init__(self.raw)

    def with_scopes(self, *scopes):
        return User(self.cluster, self.name, scopes)

    def new_thread(self):
        return self.threads.create()["thread_id"]

    def run(self, assistant, thread=None, **options):
        options = {"input": {"text": "hello"}} | options
        thread = thread or self.new_thread()
        return self.runs.join(thread, self.runs.create(thread, assistant, **options)["run_id"])
