"""A notice that a worker has claimed, with the settings of its destination."""

import uuid
from typing import NamedTuple


class ClaimedNotice(NamedTuple):
    """See the models `Notice` and `Destination`. `url` and `secret` are still encrypted."""

    id: int
    message_id: uuid.UUID
    recipient: str
    run_key: int | None
    body: bytes | None
    tries: int
    round_tries: int
    # The id of this try's `Delivery`.
    delivery: int
    name: str
    channel: str
    recipients: list[str]
    url: str
    secret: str
    allowed_networks: list[str]
