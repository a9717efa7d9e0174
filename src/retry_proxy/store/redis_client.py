"""Connections to the store, by redis-py. This file is imported only if there is a store."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import ceil
from typing import Any

from redis.asyncio import Connection, ConnectionPool, Redis, RedisCluster
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import UnixDomainSocketConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, RedisClusterException, RedisError

from retry_proxy.net.tls import Tls
from retry_proxy.store.client import Call, Entry, StoreError, StoreSettings

LONGEST_MESSAGE = 200

# It would write to stderr, which is not our log, and quote commands.
logging.getLogger("redis").setLevel(logging.CRITICAL)


class RedisClient:
    """Talks to one server or to a cluster. It raises StoreError, and never sends a call twice."""

    def __init__(self, settings: StoreSettings) -> None:
        self._password, self._is_cluster = settings.password, settings.cluster
        self._redis: Any = _cluster(settings) if settings.cluster else _single(settings)

    def server_of(self, key: str) -> str:
        """Which node of a cluster has the key, as far as is known."""
        slots = self._is_cluster and self._redis.nodes_manager.slots_cache
        return nodes[0].name if slots and (nodes := slots.get(self._redis.keyslot(key))) else ""

    async def run(self, calls: Sequence[Call]) -> list[Any]:
        """The reply to each, or its StoreError. They go in one round trip."""
        with self._explained():
            pipeline = self._redis.pipeline(transaction=False)
            for script, keys, args, _ in calls:  # with its source, which no server can then lack
                pipeline.execute_command("EVAL", script.source, len(keys), *keys, *args)
            replies = await pipeline.execute(raise_on_error=False)
        return [self._explain(each) if isinstance(each, Exception) else each for each in replies]

    async def info(self) -> list[dict[str, Any]]:
        """What INFO says of each primary."""
        nodes = self._redis.get_primaries() if self._is_cluster else ()
        with self._explained():
            found = [await self._redis.info(target_nodes=node) for node in nodes]
            return found or [await self._redis.info()]

    async def read(self, stream: str, after: bytes, most: int, wait: float) -> list[Entry]:
        """The next entries of a stream. If there is none, waits so long for one."""
        with self._explained():
            found = await self._redis.xread({stream: after}, most, ceil(wait * 1000) or None)
        return found[0][1] if found else []

    async def disconnect(self) -> None:
        """A later call connects again."""
        with suppress(Exception):
            await self._redis.aclose()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> StoreError:
        """Without the password: a server may quote the command that it refuses, or a part."""
        message = str(error) or type(error).__name__
        if not isinstance(error, RedisError | RedisClusterException | OSError):
            message = f"the store's client failed with {type(error).__name__}"
        elif isinstance(error, AuthenticationError) or "AUTH" in message:
            message = "the store refused the user or the password"
        elif self._password:
            message = message.replace(self._password, "...")
        return StoreError(message.partition(", with args")[0][:LONGEST_MESSAGE])


def _options(settings: StoreSettings) -> dict[str, Any]:
    return {
        "username": settings.url.user,
        "password": settings.password,
        "socket_connect_timeout": settings.io_timeout,
        "socket_timeout": 2 * settings.io_timeout,  # a read of a stream waits for one of them
        "retry": Retry(NoBackoff(), 0),  # a script whose reply was lost may have run
        "protocol": 2,
        "driver_info": None,
    }


def _single(settings: StoreSettings) -> Redis:
    url, options = settings.url, _options(settings)
    if url.scheme == "unix":
        options |= {"connection_class": UnixDomainSocketConnection, "path": url.host}
    else:
        options |= {"connection_class": _over(settings.tls), "host": url.host, "port": url.port}
    return Redis.from_pool(ConnectionPool(db=url.database, **options))


def _cluster(settings: StoreSettings) -> RedisCluster:
    cluster = RedisCluster(
        startup_nodes=[ClusterNode(url.host, url.port) for url in (settings.url, *settings.seeds)],
        require_full_coverage=False,
        dynamic_startup_nodes=False,  # the names in the URLs outlive the nodes' addresses
        **_options(settings),
    )
    # The constructor has no parameter for this.
    connection = cluster.get_connection_kwargs()["connection_class"] = _over(settings.tls)
    for node in cluster.startup_nodes:
        node.connection_class = connection
    return cluster


def _over(tls: Tls | None) -> type[Connection]:
    """redis-py's own TLS takes neither a context nor a server's name."""
    if tls is None:
        return Connection
    secure = {"ssl": tls.context, "server_hostname": tls.server_name}

    class TlsConnection(Connection):
        def _connection_arguments(self) -> Mapping[str, Any]:
            return {**super()._connection_arguments(), **secure}

    return TlsConnection
