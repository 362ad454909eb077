"""The few S3 calls that are needed, under one prefix of one bucket."""

import contextlib
import random
import time
import uuid
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from consistency.base import payloads
from consistency.storage.objects.errors import CorruptObject, StoreUnavailable, UnsafeStore

CONNECTIONS = 32


class Bucket:
    def __init__(self, url: str, client: Any = None, **options: Any) -> None:
        address = urlsplit(url.strip())
        if address.scheme != "s3" or not address.netloc or "@" in address.netloc:
            raise ValueError("Name the object store as s3://bucket or s3://bucket/prefix.")
        if client and options:
            raise ValueError("Give either a client, or the options to make one.")
        self.name = address.netloc
        self.prefix = f"{address.path.strip('/')}/".lstrip("/")
        self.client = client or _new_client(options)
        self._is_checked = False

    def url_of(self, key: str) -> str:
        return f"s3://{self.name}/{self.prefix}{key}"

    def get(self, key: str) -> tuple[bytes, str] | None:
        """The object's bytes and its ETag."""
        with self._reaching(key), contextlib.suppress(self.client.exceptions.NoSuchKey):
            found = self.client.get_object(Bucket=self.name, Key=self.prefix + key)
            return found["Body"].read(), found["ETag"]
        return None

    def put(self, key: str, data: bytes, replaces: str | None = None) -> str | None:
        """Write if the object's ETag is `replaces`. Without `replaces`, write only a new object.

        Return the new ETag, or None after a conflict. The client repeats a request whose reply was
        lost, so the conflict may be with this very write.
        """
        if not self._is_checked:
            self._check_conditions()
        return self._put(key, data, replaces)

    def keys(self, folder: str) -> list[str]:
        return [each["Key"].removeprefix(self.prefix) for each in self._list(folder, "Contents")]

    def folders(self) -> list[str]:
        found = self._list("", "CommonPrefixes", Delimiter="/")
        return [each["Prefix"].removeprefix(self.prefix).removesuffix("/") for each in found]

    def delete(self, key: str) -> None:
        with self._reaching(key):
            self.client.delete_object(Bucket=self.name, Key=self.prefix + key)

    def _put(self, key: str, data: bytes, replaces: str | None) -> str | None:
        condition = {"IfMatch": replaces} if replaces else {"IfNoneMatch": "*"}
        place = {"Bucket": self.name, "Key": self.prefix + key}
        with self._reaching(key):
            try:
                return str(self.client.put_object(Body=data, **place, **condition)["ETag"])
            except self.client.exceptions.ClientError as error:
                # 412: another write came first. 409: one is in progress. NoSuchKey: it was deleted.
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if status in (409, 412) or error.response["Error"].get("Code") == "NoSuchKey":
                    return None
                raise

    def _list(self, folder: str, part: str, **options: str) -> list[Any]:
        with self._reaching(folder):
            pages = self.client.get_paginator("list_objects_v2").paginate(
                Bucket=self.name, Prefix=self.prefix + folder, **options
            )
            return [each for page in pages for each in page.get(part, ())]

    def _check_conditions(self) -> None:
        key, data = f"probe-{uuid.uuid4().hex}", payloads.dump("probe")
        self._put(key, data, None)
        try:
            for header, etag in (("If-None-Match", None), ("If-Match", f'"{"0" * 32}"')):
                if self._put(key, data, etag):
                    raise UnsafeStore(
                        f"{self.url_of('')} ignores {header}, so writers could overwrite each "
                        "other. Use a store with conditional writes."
                    )
        finally:
            self.delete(key)
        self._is_checked = True

    @contextlib.contextmanager
    def _reaching(self, key: str) -> Iterator[None]:
        from botocore import exceptions

        try:
            yield
        except exceptions.FlexibleChecksumError as error:
            raise CorruptObject(f"{self.url_of(key)} is corrupt: {error}") from error
        except (exceptions.BotoCoreError, exceptions.ClientError) as error:
            raise StoreUnavailable(f"Cannot use {self.url_of(key)}: {error}") from error


def back_off(attempt: int) -> None:
    time.sleep(random.uniform(0, min(0.005 * 2**attempt, 0.5)))


def _new_client(options: dict[str, Any]) -> Any:
    try:
        import boto3
        from botocore.config import Config
    except ImportError:
        raise StoreUnavailable(
            "Object storage needs boto3: install interlock-portal[s3]."
        ) from None
    config = Config(
        connect_timeout=5,
        read_timeout=20,
        retries={"mode": "standard"},
        max_pool_connections=CONNECTIONS,
        # Not every S3-compatible store takes the newer checksums, and objects carry their own.
        request_checksum_calculation="when_required",
    )
    return boto3.Session().client("s3", **{"config": config, **options})
