# The operator and the sidecar. Any base with Python 3.11 or newer, and its venv module, will do.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE}
ENV PATH=/opt/rtj/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1

# Only the list of dependencies is installed here, so that a change to the source leaves this layer cached.
COPY pyproject.toml /tmp/
# Slim bases ship the standard library uncompiled, and a read-only pod would compile it again at every start.
# Behind a mirror or a private CA, pass the optional secrets: --secret id=pip.conf,src=… --secret id=ca.crt,src=…
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=ca.crt \
    if [ -s /run/secrets/ca.crt ]; then export PIP_CERT=/run/secrets/ca.crt; fi \
    && python3 -m venv /opt/rtj \
    && python -c 'import sys, tomllib; p = tomllib.load(sys.stdin.buffer); \
print(*p["build-system"]["requires"], *p["project"]["dependencies"], sep="\n")' \
        </tmp/pyproject.toml >/tmp/requirements.txt \
    && pip install --quiet --no-cache-dir --requirement /tmp/requirements.txt \
    && rm /tmp/pyproject.toml /tmp/requirements.txt \
    && python -m compileall -q -x '/(test|tests|site-packages)/' \
        "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

COPY . /usr/src/rtj
RUN pip install --quiet --no-cache-dir --no-index --no-deps --no-build-isolation /usr/src/rtj \
    && rm -r /usr/src/rtj

USER 65532:65532
CMD ["python", "-m", "rtj.control"]
