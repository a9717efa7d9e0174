"""Routes with a listener of their own, used files and secrets in files, in a running proxy."""

import socket
import ssl

import pytest
import trustme

from tests.support.process import free_port, until
from tests.support.upstream import reply
from tests.support.wire import Client, request_bytes


def routes(**by_name):
    """Each is an upstream and a port, or None for the main listener."""
    return {
        "routes": [
            {"name": name, "upstream": app.url, "listen": port and str(port)}
            for name, (app, port) in by_name.items()
        ]
    }


def get(port):
    with Client(port) as client:
        return client.request()


def test_a_listener_serves_only_its_routes_and_they_are_served_only_there(upstream, proxy):
    ports, apps = (free_port(), free_port()), [upstream(reply(body=b"%d" % n)) for n in range(3)]
    running = proxy(routes(a=(apps[0], None), b=(apps[1], ports[0]), c=(apps[2], ports[1])))
    assert [get(port).body for port in (running.port, *ports)] == [b"0", b"1", b"2"]
    file = routes(b=(apps[1], ports[0]), c=(apps[2], ports[1]))
    file["routes"][0]["match"] = {"prefix": "/b"}
    assert running.reload(file)["result"] == "success"
    assert [get(port).status for port in (running.port, *ports)] == [404, 404, 200]
    with Client(running.port) as client:
        assert client.request(headers={"Host": f"127.0.0.1:{ports[1]}"}).status == 404


def test_the_first_line_of_the_log_names_each_listener_of_a_route_once(upstream, proxy):
    app, first, second = upstream(reply()), free_port(), free_port()
    file = routes(a=(app, first), b=(app, None), c=(app, second), d=(app, first))
    file["routes"][0]["match"] = {"prefix": "/a"}
    running = proxy(file)
    assert running.started["route_listen"] == f"127.0.0.1:{first},127.0.0.1:{second}"
    assert "route_listen" not in proxy(routes(a=(app, None))).started


def test_a_reload_opens_a_listener_and_drains_one_that_is_left_out(upstream, proxy):
    main, slow, old, new = (
        upstream(reply()),
        upstream(reply(201, after=1)),
        free_port(),
        free_port(),
    )
    running = proxy(routes(main=(main, None), slow=(slow, old)))
    with Client(old) as busy, Client(old) as late, Client(old) as idle:
        late.send(b"GET / HTTP/1.1\r\n")
        busy.send(request_bytes("POST", body=b"order"))
        until(lambda: slow.requests)
        assert running.reload(routes(main=(main, None), slow=(slow, new)))["result"] == "success"
        with pytest.raises(ConnectionRefusedError):
            get(old)
        late.send(b"Host: a\r\n\r\n")
        assert late.read_response().status == 404
        assert busy.read_response().status == 201
        assert idle.is_closed()
    assert get(new).status == 201
    assert main.requests == []


def test_a_port_that_is_taken_refuses_the_reload_and_changes_nothing(upstream, proxy):
    app, kept, fresh = upstream(reply()), free_port(), free_port()
    running = proxy(routes(a=(app, kept)))
    with socket.create_server(("127.0.0.1", 0)) as other:
        logged = running.reload(routes(b=(app, fresh), c=(app, other.getsockname()[1])))
    assert logged["result"] == "failure"
    assert "routes[1].listen: cannot listen on" in logged["error"]
    assert get(kept).status == 200
    with pytest.raises(ConnectionRefusedError):
        get(fresh)


def test_a_shutdown_waits_for_the_requests_of_every_listener(upstream, proxy):
    app, port = upstream(reply(201, after=1)), free_port()
    running = proxy(routes(a=(app, port)), "--shutdown-timeout", "1h")
    with Client(port) as client:
        client.send(request_bytes("POST", body=b"order"))
        until(lambda: app.requests)
        running.process.terminate()
        assert client.read_response().status == 201
    assert running.process.wait(20) == 0


def test_an_own_listener_has_the_main_ones_tls(upstream, proxy, tmp_path):
    app, port, authority = upstream(reply()), free_port(), trustme.CA()
    authority.issue_cert("a.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "a.pem")
    proxy(routes(a=(app, port)), "--tls-cert-file", tmp_path / "a.pem")
    authority.configure_trust(context := ssl.create_default_context())
    plain = socket.create_connection(("127.0.0.1", port))
    with context.wrap_socket(plain, server_hostname="a.test") as client:
        client.sendall(request_bytes())
        assert client.recv(12) == b"HTTP/1.1 200"


def test_a_rotated_secret_costs_no_connection_and_a_missing_one_changes_nothing(
    upstream, proxy, tmp_path
):
    app, secret = upstream(reply()), tmp_path / "token"
    secret.write_text("first-secret\n")
    file = routes(a=(app, None))
    file["routes"][0]["request_headers"] = {"set": {"Authorization": f"${{file:{secret}}}"}}
    running = proxy(file)
    client = running.connect()
    client.request()
    for count, change in enumerate([lambda: secret.write_text("next-secret\n"), secret.unlink]):
        change()
        until(lambda count=count: running.events("config_reloaded")[count:])
        client.request()
    secret.write_text("last-secret\n")
    until(lambda: running.events("config_reloaded")[2:])
    client.request()
    sent = [each.header("authorization") for each in app.requests]
    assert sent == ["first-secret", "next-secret", "next-secret", "last-secret"]
    assert len({each.connection for each in app.requests}) == 1
    assert "-secret" not in str(running.logs)


def test_a_change_to_a_used_file_is_a_reload(upstream, proxy, tmp_path):
    old, new, used = upstream(reply(body=b"old")), upstream(reply(body=b"new")), tmp_path / "a.yaml"
    used.write_text(f"routes: {{name: a, upstream: '{old.url}'}}")
    running = proxy({"routes": [{"use": str(used)}]})
    assert running.request().body == b"old"
    used.write_text(f"routes: {{name: a, upstream: '{new.url}'}}")
    until(lambda: running.request().body == b"new")


def test_a_recipe_runs_with_no_file(upstream, proxy):
    api = upstream(reply(503), reply())
    running = proxy(None, "--use", "stripe", "--upstream", api.url)
    assert running.request("POST", "/v1/charges", body=b"amount=1").status == 200
    first, second = (each.header("idempotency-key") for each in api.requests)
    assert first == second is not None
