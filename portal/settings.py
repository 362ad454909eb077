"""Django settings, read from `INTERLOCK_*`, `DATABASE_URL` and `REDIS_URL`."""

import contextlib
import re
import secrets
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import django_stubs_ext
import environ
from django.core.exceptions import ImproperlyConfigured

from portal.admin.site.look import UNFOLD as UNFOLD
from portal.bundled import TEMPLATES as TEMPLATE_FOLDER
from portal.stack.data_dir import DataDir
from portal.stack.errors import StackError
from portal.time_zones import name_on_this_system

django_stubs_ext.monkeypatch()
env = environ.Env()


def _words(name: str) -> list[str]:
    return str(env.str(name, "")).replace(",", " ").split()


def _number(name: str, default: float, least: float, most: float = 10**9) -> Any:
    """The result has the type of `default`, which is used if the variable is unset or empty."""
    kind = type(default)
    with contextlib.suppress(ValueError):
        if least <= (number := kind(env.str(name, "").strip() or default)) <= most:
            return number
    whole = "whole " if kind is int else ""
    raise ImproperlyConfigured(f"{name} is a {whole}number from {least} to {most}.")


def _choice(name: str, default: str, *others: str) -> str:
    if (chosen := str(env.str(name, "")).strip().lower() or default) not in (default, *others):
        raise ImproperlyConfigured(f"{name} is one of: {', '.join((default, *others))}.")
    return chosen


# Without DATABASE_URL, a command uses the private servers of a running `interlock up`.
_up: dict[str, Any] = {}
UP_FILE_PROBLEM = ""
if "DATABASE_URL" not in env:
    try:
        _up = DataDir(Path(env.str("INTERLOCK_DATA_DIR", "") or ".interlock")).read("up.json")
    except (StackError, OSError) as error:
        # Only the commands that need the servers report it. `up` itself replaces the file.
        UP_FILE_PROBLEM = str(error)

DATABASE_URL = env.str("DATABASE_URL", _up.get("database_url", ""))
REDIS_URL = env.str("REDIS_URL", _up.get("redis_url", ""))
_config = env.str("INTERLOCK_CONFIG", _up.get("config", ""))
INTERLOCK_CONFIG = Path(_config) if _config else None
# Runs that one worker process has in flight at once.
INTERLOCK_CONCURRENCY = _number("INTERLOCK_CONCURRENCY", 256, least=1)
# How long a stopping worker waits for a step boundary, and a web process for its open waits.
INTERLOCK_DRAIN_SECONDS = _number("INTERLOCK_DRAIN_SECONDS", 15.0, least=0)
# How long a worker that is connected but silent keeps its runs. The same for every worker.
INTERLOCK_LEASE_SECONDS = _number("INTERLOCK_LEASE_SECONDS", 20.0, least=1)
# How long the API and workers wait for a statement or transaction before they drop its connection.
INTERLOCK_STATEMENT_SECONDS = _number("INTERLOCK_STATEMENT_SECONDS", 30.0, least=1)

# Only the web process signs anything, and it refuses to start with a key made up here.
HAS_SECRET_KEY = bool(env.str("INTERLOCK_SECRET_KEY", ""))
SECRET_KEY = env.str("INTERLOCK_SECRET_KEY", "") or secrets.token_urlsafe(50)
# Where operators reach the admin.
INTERLOCK_PUBLIC_URL = env.str("INTERLOCK_PUBLIC_URL", "").strip().rstrip("/")
_public = urlsplit(INTERLOCK_PUBLIC_URL)
if INTERLOCK_PUBLIC_URL and not (_public.scheme in ("http", "https") and _public.hostname):
    raise ImproperlyConfigured("Give INTERLOCK_PUBLIC_URL in full, as https://agents.example.com")
_loopback = ["127.0.0.1", "localhost", "[::1]"]
ALLOWED_HOSTS = _words("INTERLOCK_ALLOWED_HOSTS") or [*_loopback]
CSRF_TRUSTED_ORIGINS = _words("INTERLOCK_TRUSTED_ORIGINS")
if _public.hostname:
    ALLOWED_HOSTS.append(_public.hostname)
    CSRF_TRUSTED_ORIGINS.append(f"{_public.scheme}://{_public.netloc}")
# An admin that others can reach needs TLS, unless its public address says otherwise.
_needs_tls = _public.scheme == "https" if _public.scheme else bool({*ALLOWED_HOSTS} - {*_loopback})
SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = _needs_tls
SECURE_HSTS_SECONDS = 365 * 86400 if _needs_tls else 0
SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = _needs_tls
# At most 64 MB, because one step cannot store more: see `LARGEST_COMMIT`.
DATA_UPLOAD_MAX_MEMORY_SIZE = _number("INTERLOCK_BODY_MB", 25, least=1, most=64) * 2**20
# The rate limit of each API key, counted separately in each web process.
INTERLOCK_REQUESTS_PER_SECOND = _number("INTERLOCK_REQUESTS_PER_SECOND", 5000, least=1)
# The most pending runs that one client may have.
INTERLOCK_QUEUED_RUNS = _number("INTERLOCK_QUEUED_RUNS", 100_000, least=1)
# Normalised to the form that browsers send: in lower case, with no path and no default port.
INTERLOCK_CORS_ORIGINS = [
    re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", each.lower().rstrip("/"))
    for each in _words("INTERLOCK_CORS_ORIGINS")
]
if not all(re.fullmatch(r"[a-z][a-z+.-]*://[^/*]+", each) for each in INTERLOCK_CORS_ORIGINS):
    raise ImproperlyConfigured("List INTERLOCK_CORS_ORIGINS in full, as https://app.example.com")

# Where idle threads are archived, and after how many days. With 0 days, archives are only read.
INTERLOCK_ARCHIVE_URL = env.str("INTERLOCK_ARCHIVE_URL", "").strip()
INTERLOCK_ARCHIVE_DAYS = _number("INTERLOCK_ARCHIVE_DAYS", 0.0, least=0, most=36_500)
# How long a restored thread's archive is kept, since older database backups still refer to it.
INTERLOCK_ARCHIVE_GRACE_DAYS = _number("INTERLOCK_ARCHIVE_GRACE_DAYS", 35.0, least=0, most=36_500)
INTERLOCK_ARCHIVE_OPTIONS = {
    option: value
    for option, name in {
        "endpoint_url": "INTERLOCK_ARCHIVE_ENDPOINT",
        "region_name": "INTERLOCK_ARCHIVE_REGION",
        "aws_access_key_id": "INTERLOCK_ARCHIVE_ACCESS_KEY",
        "aws_secret_access_key": "INTERLOCK_ARCHIVE_SECRET_KEY",
    }.items()
    if (value := env.str(name, "").strip())
}
if (INTERLOCK_ARCHIVE_URL or INTERLOCK_ARCHIVE_DAYS) and not re.match(
    "s3://[^/@]+(/|$)", INTERLOCK_ARCHIVE_URL
):
    raise ImproperlyConfigured("Give INTERLOCK_ARCHIVE_URL as s3://bucket or s3://bucket/prefix")

_mail_url = env.str("INTERLOCK_EMAIL_URL", "") or "smtp://"
# A misspelt scheme would otherwise send the mail without TLS.
if not _mail_url.startswith(("smtp://", "smtp+tls://", "smtp+ssl://")):
    raise ImproperlyConfigured("Start INTERLOCK_EMAIL_URL with smtp+tls://, smtp+ssl:// or smtp://")
_mail = env.email_url_config(_mail_url)
EMAIL_HOST, EMAIL_HOST_USER = _mail["EMAIL_HOST"], _mail["EMAIL_HOST_USER"]
EMAIL_HOST_PASSWORD = _mail["EMAIL_HOST_PASSWORD"]
EMAIL_USE_TLS, EMAIL_USE_SSL = _mail.get("EMAIL_USE_TLS", False), _mail.get("EMAIL_USE_SSL", False)
EMAIL_PORT = _mail["EMAIL_PORT"] or (465 if EMAIL_USE_SSL else 587 if EMAIL_USE_TLS else 25)
# A password goes only over TLS, whatever the scheme.
EMAIL_USE_TLS = EMAIL_USE_TLS or bool(EMAIL_HOST_PASSWORD and not EMAIL_USE_SSL)
EMAIL_TIMEOUT = 10
DEFAULT_FROM_EMAIL = env.str("INTERLOCK_EMAIL_FROM", "")

_database: dict[str, Any] = env.db_url_config(DATABASE_URL or "postgresql:///interlock")
DATABASES = {
    "default": _database
    | {
        "CONN_MAX_AGE": 0,
        "DISABLE_SERVER_SIDE_CURSORS": True,  # They do not survive PgBouncer.
        "OPTIONS": {"connect_timeout": 3, "tcp_user_timeout": 10_000}
        | {"keepalives_idle": 5, "keepalives_interval": 2, "target_session_attrs": "primary"}
        | _database.get("OPTIONS", {}),
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

_redis = {"address": REDIS_URL, "socket_timeout": 2, "socket_connect_timeout": 2}
CHANNEL_LAYERS = {
    "default": {
        "BACKEND": "channels_redis.pubsub.RedisPubSubChannelLayer",
        "CONFIG": {"hosts": [_redis], "prefix": "interlock:live:"},
    }
}

INSTALLED_APPS = [
    "portal.apps.PortalConfig",
    "consistency",
    "unfold",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django.contrib.humanize",
    "ninja",
    "axes",
]
# For the admin only. The API has its own short path: see `portal/api/handler.py`.
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "servestatic.middleware.ServeStaticMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "portal.admin.site.security.ContentPolicyMiddleware",
    "portal.admin.site.outage.OutageMiddleware",
    "axes.middleware.AxesMiddleware",
]
ROOT_URLCONF = "portal.urls"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [TEMPLATE_FOLDER],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
            "builtins": ["portal.admin.showing", "django.contrib.humanize.templatetags.humanize"],
        },
    }
]
STATIC_URL = "/static/"
SERVESTATIC_USE_FINDERS = True
SESSION_ENGINE = "portal.access.sessions"
LOGIN_URL = "admin:login"
LOGIN_REDIRECT_URL = "admin:index"
AUTHENTICATION_BACKENDS = [
    "axes.backends.AxesStandaloneBackend",
    "django.contrib.auth.backends.ModelBackend",
]
# Lock out by username and IP address together, so that a stranger cannot lock an operator out.
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_FAILURE_LIMIT, AXES_COOLOFF_TIME = 5, timedelta(minutes=15)
AXES_RESET_ON_SUCCESS = AXES_DISABLE_ACCESS_LOG = True
AXES_ENABLE_ADMIN = AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = False
AXES_LOCKOUT_CALLABLE = "portal.admin.site.security.locked_out"
AXES_USERNAME_CALLABLE = "portal.admin.site.security.login_name"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
TIME_ZONE = env.str("INTERLOCK_TIME_ZONE", "").strip() or "UTC"
try:
    ZoneInfo(TIME_ZONE)
except (KeyError, ValueError, OSError):
    raise ImproperlyConfigured("INTERLOCK_TIME_ZONE is a name such as Europe/Paris.") from None
TIME_ZONE = name_on_this_system(TIME_ZONE)
USE_I18N = False

_log_format = _choice("INTERLOCK_LOG_FORMAT", "text", "json")
_log_level = _choice("INTERLOCK_LOG_LEVEL", "warning", "debug", "info", "error", "critical")
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "text": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"},
        "json": {"()": "portal.monitoring.logs.JsonFormatter"},
    },
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": _log_format}},
    "root": {"handlers": ["console"], "level": _log_level.upper()},
    "loggers": {
        "django": {"handlers": [], "level": "ERROR"},
        # The pool warns of every connection that an outage breaks. We log the outage itself.
        "psycopg.pool": {"level": "ERROR"},
        # These two log a traceback for each attempt to reconnect.
        "celery.worker.consumer": {"level": "CRITICAL"},
        "channels_redis.pubsub": {"level": "CRITICAL"},
    },
}
