"""A mail server's password travels only over TLS, to a server with the right certificate."""

import contextlib
import runpy
import ssl

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from portal import settings as settings_module
from portal.notices import mail
from portal.notices.errors import NotDelivered
from portal.stack.ports import free_port
from tests.notices.receivers import Mailbox, certified


@pytest.fixture
def mail_server(monkeypatch, settings):
    """It takes a password with or without TLS, and notes which it was."""

    @contextlib.contextmanager
    def serving(tls):
        logins, port = [], free_port()

        def log_in(server, session, envelope, mechanism, given):
            logins.append((given.password, bool(session.ssl)))
            return AuthResult(success=True)

        monkeypatch.setenv("INTERLOCK_EMAIL_URL", f"smtp://shop:secret@localhost:{port}")
        monkeypatch.setenv("INTERLOCK_EMAIL_FROM", "interlock@shop.test")
        for name, value in runpy.run_path(settings_module.__file__).items():
            if name.isupper() and "EMAIL" in name:
                setattr(settings, name, value)
        options = {"authenticator": log_in, "auth_require_tls": False, "tls_context": tls}
        server = Controller(Mailbox(), "127.0.0.1", port, ready_timeout=30, **options)
        server.start()
        try:
            yield logins
        finally:
            server.stop()

    settings.EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
    monkeypatch.setattr(mail, "in_words", lambda _: ("Subject", "Text"))
    return serving


def send():
    return mail.send("ann@shop.test", b"", "1")


def test_password_is_kept_from_a_server_without_starttls(mail_server):
    with mail_server(None) as logins, pytest.raises(NotDelivered, match="does not offer STARTTLS"):
        send()

    assert logins == []


def test_password_goes_over_starttls_once_the_certificate_is_trusted(
    mail_server, tmp_path, monkeypatch
):
    with mail_server(certified("localhost", tmp_path)[0]) as logins:
        with pytest.raises(ssl.SSLCertVerificationError):
            send()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate"))
        assert send() == "Accepted by the mail server"

    assert logins == [(b"secret", True)]
