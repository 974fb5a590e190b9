"""The connection to Redis, which the gateway and the workers configure alike."""

import os
import ssl

from celery import Celery
from kombu.exceptions import KombuError
from redis import RedisError

_SOCKET_TIMEOUT_SECONDS = 3
_PROBE_KEY = "oncontour.readiness"
_PROBE_EXPIRY_SECONDS = 60


def is_broker_writable(broker_url: str) -> bool:
    """Return whether Redis accepts a write, which a replica or one out of memory does not."""
    try:
        with create_celery_app(broker_url) as app, app.connection_for_write() as connection:
            client = connection.default_channel.client  # type: ignore[attr-defined]
            client.set(_PROBE_KEY, 1, ex=_PROBE_EXPIRY_SECONDS)
    except (KombuError, RedisError, OSError):
        return False
    return True


def create_celery_app(broker_url: str) -> Celery:
    """Return a Celery application on `broker_url`. It connects on first use."""
    # Another program's CELERY_BROKER_URL and the like would override what is set here.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    app = Celery("oncontour", broker=broker_url, set_as_current=False)
    app.conf.update(
        task_default_queue="oncontour",
        task_ignore_result=True,
        # Acknowledged late, so that a busy worker holds no second job back from an idle one.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,  # such as a Redis that is out of memory or read-only
        worker_cancel_long_running_tasks_on_connection_loss=True,  # solo has none, but it warns
        broker_transport_options={
            "socket_timeout": _SOCKET_TIMEOUT_SECONDS,
            "socket_connect_timeout": _SOCKET_TIMEOUT_SECONDS,
            "max_retries": 0,
            # With it, an acknowledgement that Redis misses keeps the worker's one slot for ever.
            "ack_emulation": False,
        },
    )
    if broker_url.startswith("rediss:"):  # kombu would trust any certificate
        app.conf.broker_use_ssl = {"ssl_cert_reqs": ssl.CERT_REQUIRED}
    return app
