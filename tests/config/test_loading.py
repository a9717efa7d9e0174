"""The file as a whole: its forms, its limits, and what a refusal says."""

import copy
import json
import os
from random import Random

import pytest
import trustme
import yaml

from retry_proxy.config.load import LARGEST, load_file
from retry_proxy.config.problems import ConfigError
from retry_proxy.routing.table import compile_table
from tests.support.compiled import config, table
from tests.support.process import ROOT

MINIMAL = "routes:\n  - name: app\n    upstream: http://127.0.0.1:8000\n"
FULL = (ROOT / "config" / "full.yaml").read_text()


def refusal(file, env=None):
    with pytest.raises(ConfigError) as error:
        table(file, env)
    return str(error.value)


@pytest.mark.parametrize(
    "form",
    [
        FULL.encode("utf-8-sig"),
        FULL.encode("utf-16"),
        FULL.replace("\n", "\r\n"),
        f"---\n{FULL}...\n",
        f"{FULL}---\n",
        json.dumps(yaml.safe_load(FULL), indent="\t"),
    ],
    ids=["bom", "utf-16", "crlf", "markers", "empty second document", "json"],
)
def test_a_file_means_the_same_however_it_was_saved(form):
    assert config(form).file == config(FULL).file


def test_anchors_and_merges_keep_their_order_and_give_way_to_own_keys():
    file = """
    routes:
      - &first
        name: a
        upstream: http://app
        request_headers: {set: &headers {E: 1, D: 2, C: 3, B: 4, A: 5}}
      - <<: *first
        name: b
        request_headers: {set: {<<: *headers, C: own}}
    """
    second = config(file).file.routes[1]
    assert (second.name, second.upstream[0].host) == ("b", "app")
    assert list(second.request_headers.set.items()) == [
        ("C", "own"),
        *zip("EDBA", "1245", strict=True),
    ]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("", "test.yaml: the file is empty; the least that works is"),
        ("# only a comment\n", "the file is empty"),
        ("- a\n- b\n", "the file is not a mapping"),
        ("apiVersion: v1\n", "the key routes is missing"),
        ("routes: []\n", ":1: routes: there are no routes"),
        (b"routes:\n  - name: caf\xe9\n", ":2: this is not UTF-8 text"),
        ("routes:\n\t- name: a\n", "indent with spaces, not tabs"),
        (f"```yaml\n{MINIMAL}```\n", "remove the ``` lines"),
        (MINIMAL.replace("name: ", "name:\xa0"), "line 2 has a no-break space"),
        ("routes:\n  - name:\xa0a\n    upstream: ${URL}\n", "line 2 has a no-break space"),
        ("routes: [{name: a, upstream: ${URL}}]", 'quote a variable: "${NAME}"'),
        (f"{MINIMAL}---\n{MINIMAL}", ":5: a second document starts here"),
        (f"{MINIMAL}    name: b\n", ":4: routes[0].name: this key is repeated from line 2"),
        (f"{MINIMAL}  - {{name: app, upstream: http://b}}", ":4: routes[1].name: an earlier route"),
        (MINIMAL.replace("app", "_unmatched"), "kept for requests that match no route"),
        (f"{MINIMAL}    match: {{hosts: [*.example.com]}}", "quote a value that starts with *"),
        (f"{MINIMAL}listen: 8080", "listen: unknown key; this is set on the command line"),
        (f"{MINIMAL}policies: {{a: {{fallback: off}}}}", "it belongs at routes[N].fallback"),
        (f"{MINIMAL}policies: {{a: off}}", "use the policy none"),
        ("routes: &a [*a]", "names no anchor that ends above it"),
        ("routes: !!python/object:os.system x", "tags are not supported"),
        ("routes:\n  name: a\n  upstream: http://a\n  polcy: x", ":4: routes[0].polcy: unknown"),
        (
            "upstreams: {orders: {urls: http://a}}\nroutes: [{name: a, upstream: order}]",
            ':2: routes[0].upstream: there is no upstream "order"; did you mean orders?',
        ),
        (f'{MINIMAL}"\\e[2Jkey": 1', "\\x1b[2Jkey: unknown key"),
    ],
)
def test_a_wrong_file_is_refused_with_place_cause_and_mend(file, message):
    assert message in refusal(file)


def test_all_problems_are_shown_at_once_in_the_order_of_the_file():
    file = """\
    policies:
      a: {extends: a}
    routes:
      - name: app
        upstream: ${UNSET}
        policy: {retries: 3}
        name: again
      - upstream: http://b
    limits: {client_idle: 5}
    """
    lines = [line.split(":")[1] for line in refusal(file).splitlines()]
    assert lines == ["2", "5", "6", "7", "8", "9"]


def test_routes_written_by_name_are_one_problem():
    assert refusal("routes:\n  app: {upstream: http://a}\n  api: http://b") == (
        "test.yaml:1: routes: expected a list, not a mapping of names;"
        ' start each item with "- name:"'
    )


def test_a_flood_of_problems_is_cut_short():
    lines = refusal(MINIMAL + "".join(f"key{n}: 1\n" for n in range(150))).splitlines()
    assert (len(lines), lines[-1]) == (101, "... and 50 more")


@pytest.mark.parametrize(("name", "cause"), [("absent", "check the path"), ("", "Is a directory")])
def test_a_path_that_is_no_file_is_named(tmp_path, name, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        load_file(tmp_path / name)
    assert str(error.value).startswith(f"{tmp_path / name}: ")


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ConfigError, match=r"loop: cannot read the file: .*permissions"):
        load_file(tmp_path / "loop")


def test_a_file_may_be_one_mebibyte_and_no_more(tmp_path):
    path = tmp_path / "big.yaml"
    path.write_text(MINIMAL.ljust(LARGEST, "#"))
    assert len(load_file(path).file.routes) == 1
    os.truncate(path, LARGEST + 1)
    with pytest.raises(ConfigError, match="larger than 1 MiB"):
        load_file(path)


def test_a_file_may_be_fifty_deep_and_no_more():
    def nested(depth):
        return f"{MINIMAL}x: {'[' * (depth - 1)}{']' * (depth - 1)}"

    assert "x: unknown key" in refusal(nested(50))
    assert "nested more than 50 deep" in refusal(nested(51))
    flood = refusal(f"routes: {'[' * 100_000}")
    assert flood == "test.yaml:1: this is nested more than 50 deep; flatten it"
    through_aliases = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(60))
    assert "nested more than 50 deep" in refusal(through_aliases)


@pytest.mark.parametrize("shape", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_may_not_expand_without_end(shape):
    levels = (f"a{n + 1}: &a{n + 1} {shape.format(f'*a{n},' * 9)}\n" for n in range(12))
    assert "more than 100,000 nodes" in refusal("a0: &a0 {k: v}\n" + "".join(levels))


def test_a_file_of_countless_tiny_values_is_refused_before_they_are_checked():
    flood = refusal(f"routes: [{'a,' * 200_000}]")
    assert flood == "test.yaml:1: the file has more than 150,000 keys and values; use fewer"


def test_certificates_are_found_beside_the_file_and_must_be_pem(tmp_path):
    path = tmp_path / "tls.yaml"
    path.write_text(
        "upstreams: {a: {urls: https://a, tls: {ca_file: ca.pem}}}\nroutes: {name: a, upstream: a}"
    )
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    assert (
        len(compile_table(load_file(path)).routes[0].upstream.pool.tls.context.get_ca_certs()) == 1
    )
    (tmp_path / "ca.pem").write_text("junk")
    with pytest.raises(ConfigError, match=r":1: upstreams.a.tls: .* must be PEM"):
        compile_table(load_file(path))


@pytest.mark.parametrize(
    ("written", "env", "value"),
    [
        ("${A}", {"A": "x"}, "x"),
        ("${A}-${B}", {"A": "x", "B": ""}, "x-"),
        ("${A:-d}", {}, "d"),
        ("${A:-d}", {"A": ""}, "d"),
        ("${A:-d}", {"A": "x"}, "x"),
        ("${A:-}", {}, ""),
        ("$${A} $A $$", {"A": "x"}, "${A} $A $$"),
        ("${A}", {"A": "${B} {k: [v]} #"}, "${B} {k: [v]} #"),
        ("${A}", {"A": "null"}, "null"),
    ],
)
def test_a_variable_is_text_in_a_value(written, env, value):
    file = f"{MINIMAL}    fallback: {{body: '{written}'}}"
    assert config(file, env).file.routes[0].fallback.body == value


def test_a_variable_can_stand_for_a_number_a_list_or_a_switch():
    file = MINIMAL + "    policy: {retry: {max_attempts: '${N}', methods: '${M}'}, budget: '${B}'}"
    policy = table(file, {"N": "2\n", "M": "get,head", "B": "off"}).routes[0].policy
    assert (policy.max_attempts, policy.methods, policy.budget) == (2, {"GET", "HEAD"}, None)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("${URL}", "the variable URL is not set"),
        ("${URL", "write ${NAME}"),
        ("${1}", "write ${NAME}"),
    ],
)
def test_a_bad_variable_is_one_problem(written, message):
    (line,) = refusal(f"routes:\n  - name: a\n    upstream: {written}").splitlines()
    assert line.startswith(f"test.yaml:3: routes[0].upstream: {message}")


def places(tree):
    """Each holder of a value in a tree, with that value's key."""
    for key in range(len(tree)) if isinstance(tree, list) else tree:
        yield tree, key
        if isinstance(tree[key], list | dict):
            yield from places(tree[key])


@pytest.mark.parametrize("secret", ["hunter2\nx", "hunter2", "(?P=hunter2)", "73519428"])
def test_no_message_shows_a_variables_text_whichever_key_it_is_given_to(secret):
    file, refused = yaml.safe_load(FULL), 0
    for holder, key in places(file):
        original, holder[key] = holder[key], "${SECRET}"
        try:
            table(file, {"SECRET": secret})
        except ConfigError as error:
            refused += 1
            assert "hunter2" not in str(error)  # noqa: PT017
            assert "7351" not in str(error)  # noqa: PT017
        holder[key] = original
    assert refused > 100


@pytest.mark.parametrize(
    "keys",
    [
        "upstream: http://me:hunter2@app",
        "upstream: http://app/?token=hunter2",
        "upstream: ftp://app/hunter2",
        "upstream: http://me:hunter2",
        "upstream:http://me:hunter2@app",
        "upstream: http://a, request_headers: {set: {Authorization:hunter2}}",
        "upstream: http://a, request_headers: {set: {Authorization Bearer hunter2}}",
        "upstream: http://a, request_headers: {set: {X-Key=hunter2}}",
        "upstream: http://a, request_headers: {set: ['X-Key: hunter2']}",
        'upstream: http://a, request_headers: {set: {X-Key: "hunter2\\nx"}}',
        "upstream: http://a, request_headers: {set: {X-Key: *hunter2}}",
        "upstream: http://a, request_headers: {set: {X-Key: !hunter2 }}",
        "upstream: http://a, request_headers: {set: {X-Key: 'hunter2}}",
    ],
)
def test_no_message_shows_a_secret_from_a_url_or_a_header(keys):
    assert "hunter2" not in refusal(f"routes: [{{name: a, {keys}}}]")


def test_a_damaged_file_loads_or_is_refused_but_never_crashes():
    junk = [
        None,
        "",
        "x",
        "off",
        "on",
        0,
        -1,
        1e99,
        [],
        {},
        [[]],
        [None],
        {"x": {}},
        "\0",
        "é" * 300,
    ]
    random, pristine, refused = Random(1), yaml.safe_load(FULL), 0
    for _ in range(600):
        file = copy.deepcopy(pristine)
        holder, key = random.choice(list(places(file)))
        other, other_key = random.choice(list(places(pristine)))
        holder[key] = random.choice([random.choice(junk), other[other_key]])
        try:
            table(file)
        except ConfigError:
            refused += 1
    assert 300 < refused < 600


def test_a_top_level_x_key_holds_anchors_and_a_blank_group_of_settings_is_absent():
    file = "x-common: &c {upstream: 'a:1'}\nlimits:\nroutes: [{<<: *c, name: a, match: null}]\n"
    assert table(file).routes[0].upstream.urls[0].origin == "http://a:1"


def test_a_backslash_in_double_quotes_is_not_blamed_on_indentation():
    assert "in single quotes" in refusal(MINIMAL + '    match: {regex: "\\d"}\n')


def test_a_stores_url_may_hold_its_password_and_name_valkey():
    store = table(MINIMAL + "store: {url: 'valkeys://:p%40ss@host'}").store
    assert (store.url.scheme, store.url.host, store.password) == ("rediss", "host", "p@ss")
    assert "p%40ss" not in repr(store.url)


def test_too_many_urls_or_inherited_rules_in_all_are_refused():
    routes = [{"name": f"r{n}", "upstream": "u"} for n in range(201)]
    many = {"u": {"urls": [f"http://h{n}" for n in range(250)]}}
    assert "over 50,000 URLs" in refusal({"upstreams": many, "routes": routes})
    policies = {"default": {"retry": {"rules": [{"when": {"statuses": 503}}] * 500}}}
    file = {"upstreams": {"u": {"urls": "http://h"}}, "policies": policies, "routes": routes}
    assert len({id(route.policy) for route in table(file).routes}) == 1
    file["routes"] = [route | {"policy": {"hedge": "on"}} for route in routes]
    assert "over 100,000 rules" in refusal(file)
