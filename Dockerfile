# Any image with Python 3.11 or later and its venv module will do.
ARG BASE=python:3.14-slim

FROM ${BASE} AS build
RUN python3 -m venv /opt/retry-proxy
WORKDIR /build
COPY pyproject.toml constraints.txt README.md ./
COPY config config
COPY src src
RUN /opt/retry-proxy/bin/pip install --no-cache-dir -c constraints.txt '.[all]' \
 && /opt/retry-proxy/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/retry-proxy /opt/retry-proxy
ENV PATH=/opt/retry-proxy/bin:$PATH \
    RETRY_PROXY_LISTEN=*:7070 \
    RETRY_PROXY_ADMIN_LISTEN=*:7071 \
    RETRY_PROXY_STATE_DIR=/var/lib/retry-proxy
RUN install -d -o 65532 -g 65532 -m 700 /var/lib/retry-proxy
VOLUME /var/lib/retry-proxy
# A number, because Kubernetes cannot verify runAsNonRoot for a name.
USER 65532:65532
EXPOSE 7070 7071
# http.client, unlike urllib, ignores HTTP_PROXY.
HEALTHCHECK --interval=10s --timeout=3s --start-period=10s CMD ["python3", "-c", "\
import http.client, os, sys; \
port = os.environ['RETRY_PROXY_ADMIN_LISTEN'].rpartition(':')[2]; \
admin = http.client.HTTPConnection('127.0.0.1', int(port), timeout=2); \
admin.request('GET', '/healthz'); \
sys.exit(admin.getresponse().status != 200)"]
# No shell in between, so that signals reach the proxy.
ENTRYPOINT ["retry-proxy"]
CMD ["run"]
