# One image for every role. Build it from the root of the repository, as `make image` does.
ARG BASE=python:3.11-slim

# A stage of its own, so that only a change of the dependencies installs them again.
FROM ${BASE} AS requirements
COPY pyproject.toml /
RUN python -c 'import tomllib; p = tomllib.load(open("/pyproject.toml", "rb"))["project"]; \
extras = [each for name in ("kubernetes", "alarms", "epics", "mqtt", "s3") for each in p["optional-dependencies"][name]]; \
print(*p["dependencies"], *extras, sep="\n")' >/requirements.txt

FROM ${BASE} AS dependencies
COPY --from=requirements /requirements.txt /opt/daqmill/
RUN python -m venv /opt/daqmill \
    && /opt/daqmill/bin/pip install --quiet --no-cache-dir -r /opt/daqmill/requirements.txt
# Numba takes a kernel from its cache only if it was compiled for the same model of CPU.
ARG CPU=generic
ENV PATH=/opt/daqmill/bin:$PATH NUMBA_CPU_NAME=${CPU} NUMBA_CPU_FEATURES=""

FROM dependencies AS wheel
COPY . /source
RUN pip wheel --quiet --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM dependencies
COPY --from=wheel /wheel /source/tools/warm.py /opt/daqmill/build/
RUN pip install --quiet --no-cache-dir --no-deps /opt/daqmill/build/*.whl \
    && NUMBA_CACHE_DIR=/opt/daqmill/kernels python /opt/daqmill/build/warm.py \
    && chmod -R a+rX /opt/daqmill/kernels \
    && install -d -o 10001 -g 10001 /data
# Numba does not even read a cache that it cannot write to, so each container gets a copy.
RUN printf '#!/bin/sh -e\ncp -RT /opt/daqmill/kernels "$NUMBA_CACHE_DIR"\nexec "$@"\n' \
    >/opt/daqmill/bin/with-kernels && chmod 755 /opt/daqmill/bin/with-kernels
USER 10001:10001
WORKDIR /experiment
ENV HOME=/tmp NUMBA_CACHE_DIR=/tmp/kernels PYTHONUNBUFFERED=1
ENTRYPOINT ["with-kernels", "daqmill"]
CMD ["--help"]
