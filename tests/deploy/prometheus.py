"""A real Prometheus, which either watches a proxy or holds what was recorded of one."""

import json
import re
import subprocess
import time
from urllib.parse import urlencode

from tests.deploy.files import ALERTS, expand, output_of, queries_of, read_yaml
from tests.support.process import free_port, program, until
from tests.support.wire import Client

WINDOW = "4s"


def watching(folder, proxy_port):
    """With the shipped scrape config and alerts, their minutes cut to seconds."""
    port, config = free_port(), read_yaml(ALERTS.with_name("prometheus.yml"))
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{proxy_port}"]}]
    del config["scrape_configs"][0]["dns_sd_configs"]
    # A second program that exports process_*, as there will be in any real Prometheus.
    itself = [{"targets": [f"127.0.0.1:{port}"]}]
    config["scrape_configs"].append({"job_name": "prometheus", "static_configs": itself})
    rules = re.sub(r"for: \d+m", "for: 1s", ALERTS.read_text())
    (folder / ALERTS.name).write_text(re.sub(r"\[\dm]", f"[{WINDOW}]", rules))
    return Prometheus(folder, config, port)


def holding(folder, scrapes):
    """With these scrapes, {time: {series: value}}, in its database."""
    lines = (f"{name} {x} {at}\n" for at, scrape in scrapes.items() for name, x in scrape.items())
    (file := folder / "scrapes.txt").write_text("".join(lines) + "# EOF\n")
    output_of("promtool", "tsdb", "create-blocks-from", "openmetrics", file, folder / "data")
    return Prometheus(folder, {}, free_port())


class Prometheus:
    def __init__(self, folder, config, port):
        self._port = port
        (folder / "prometheus.yml").write_text(json.dumps(config))
        self._process = subprocess.Popen(
            [
                program("prometheus"),
                f"--config.file={folder / 'prometheus.yml'}",
                f"--storage.tsdb.path={folder / 'data'}",
                f"--web.listen-address=127.0.0.1:{self._port}",
                "--log.level=error",
            ]
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def wait_for(self, expression):
        until(self._is_ready, timeout=60)
        deadline = time.monotonic() + 60
        while not self.query(expression):
            assert time.monotonic() < deadline, (expression, self.query("ALERTS"))
            time.sleep(0.2)

    def query(self, expression, **parameters):
        """[(labels, value)]"""
        result = self._ask("query", query=expression, **parameters)["result"]
        return [(each["metric"], float(each["value"][1])) for each in result]

    def draw(self, title, start, end, **variables):
        """{legend: values}. A column of the table has the routes for legends, and one value."""
        lines = {}
        for target in queries_of(title):
            query = expand(target["expr"], **variables)
            legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
            if target["instant"]:
                found = [(labels, [x]) for labels, x in self.query(query, time=end)]
                legend = "{route}"
            else:
                found = self.query_range(query, start, end)
            for labels, values in found:
                name = legend.format_map({"code": ""} | labels).strip()
                assert name not in lines
                lines[name] = values
        return lines

    def query_range(self, expression, start, end):
        """[(labels, values)], without the NaNs that Grafana draws as gaps."""
        result = self._ask("query_range", query=expression, start=start, end=end, step=0.5)
        return [
            (each["metric"], [float(value) for _, value in each["values"] if value != "NaN"])
            for each in result["result"]
        ]

    def label_values(self, selector, label):
        return self._ask(f"label/{label}/values", **{"match[]": selector})

    def _is_ready(self):
        try:
            return self._get("/-/ready").status == 200
        except ConnectionError:
            return False

    def _ask(self, path, **parameters):
        response = self._get(f"/api/v1/{path}?{urlencode(parameters)}")
        assert response.status == 200, response.body
        return json.loads(response.body)["data"]

    def _get(self, target):
        with Client(self._port) as client:
            return client.request("GET", target)
