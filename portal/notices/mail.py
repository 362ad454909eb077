"""Sending a notice by email."""

import smtplib

from django.conf import settings
from django.core.mail import EmailMessage

from portal.notices.errors import NotDelivered
from portal.notices.wording import in_words

NOT_SET_UP = "Email is not set up: set INTERLOCK_EMAIL_URL and INTERLOCK_EMAIL_FROM."
NO_TLS = "The mail server does not offer STARTTLS, and a password is never sent without it."


def is_set_up() -> bool:
    return bool(settings.EMAIL_HOST and settings.DEFAULT_FROM_EMAIL)


def send(recipient: str, body: bytes, message_id: str) -> str:
    """It blocks, so call it off the event loop."""
    if not is_set_up():
        raise NotDelivered(NOT_SET_UP)
    domain = settings.DEFAULT_FROM_EMAIL.rpartition("@")[2].rstrip("> ")
    headers = {"Message-ID": f"<{message_id}@{domain}>", "Auto-Submitted": "auto-generated"}
    try:
        EmailMessage(*in_words(body), to=[recipient], headers=headers).send()
    except smtplib.SMTPRecipientsRefused as refusal:
        ((code, reason),) = refusal.recipients.values()
        message = f"The recipient was refused: {code} {reason.decode(errors='replace')}"
        raise NotDelivered(message, is_final=code >= 500) from refusal
    except smtplib.SMTPNotSupportedError as error:
        needs_tls = "STARTTLS" in str(error) and settings.EMAIL_HOST_PASSWORD
        raise NotDelivered(NO_TLS if needs_tls else str(error)) from error
    return "Accepted by the mail server"
