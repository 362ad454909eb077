"""`interlock`, with a sync middleware that holds a request until a folder has a file `go`."""

import time
import uuid
from pathlib import Path


def slow_middleware(get_response):
    def respond(request):
        if folder := request.headers.get("X-Hold"):
            Path(folder, str(uuid.uuid4())).touch()
            while not Path(folder, "go").exists():
                time.sleep(0.05)
        return get_response(request)

    return respond


if __name__ == "__main__":
    from django.contrib.auth.hashers import PBKDF2PasswordHasher

    from portal import cli, settings

    PBKDF2PasswordHasher.iterations = 1  # As in the fork server, which makes the first login.
    settings.MIDDLEWARE.append("__main__.slow_middleware")
    cli.main()
